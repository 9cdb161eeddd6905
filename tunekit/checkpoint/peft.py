"""Adapters in PEFT's format."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tunekit.adapters.lora import adapters
from tunekit.checkpoint.weights import WeightFiles, write_tensors
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.text import read_json, write_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_UNSUPPORTED = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "modules_to_save")


def write_adapter(model: Decoder, folder: Path, base: str) -> None:
    first = next(iter(adapters(model).values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted({path.rpartition(".")[2] for path in adapters(model)}),
        "r": first.rank,
        "lora_alpha": int(first.alpha) if first.alpha == int(first.alpha) else first.alpha,
        "lora_dropout": first.dropout,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, _tensors(model))


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not an adapter: it has no {CONFIG}. Name a run's adapter/ or a checkpoint.")
    config = read_json(folder / CONFIG)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("peft_type") != "LORA" or unsupported:
        what = ", ".join(unsupported) or config.get("peft_type")
        raise UserError(f"The adapter in {folder} uses {what}, but tunekit reads only plain LoRA.")
    return config


def check_adapter(model: Decoder, folder: Path) -> WeightFiles:
    config, files = read_adapter_config(folder), WeightFiles(folder, [WEIGHTS])
    first = next(iter(adapters(model).values()))
    shapes = {key: tuple(tensor.shape) for key, tensor in _tensors(model).items()}
    if files.shapes != shapes or config["lora_alpha"] != first.alpha:
        raise UserError(
            f"The adapter in {folder} does not fit this model. It has lora_rank {config['r']} and lora_alpha "
            f"{config['lora_alpha']} on {config['target_modules']} of {config.get('base_model_name_or_path')}. "
            "Set the same under 'model'."
        )
    return files


@torch.no_grad()
def load_adapter(model: Decoder, folder: Path) -> None:
    files = check_adapter(model, folder)
    for key, tensor in _tensors(model).items():
        tensor.copy_(files.read(key))


def _tensors(model: Decoder) -> dict[str, Tensor]:
    return {
        f"base_model.model.{path}.{name}.weight": getattr(layer, name)
        for path, layer in adapters(model).items()
        for name in ("lora_A", "lora_B")
    }
