"""Adapters in PEFT's format."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tunekit.adapters.lora import AdapterSpec
from tunekit.adapters.swap import adapter_spec, adapters
from tunekit.checkpoint.weights import WeightFiles, stored_name, write_tensors
from tunekit.errors import UserError
from tunekit.formats import migrated, stamp
from tunekit.models.decoder import Decoder
from tunekit.text import read_json, write_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NF4 = "base_quantization.json"  # a file of its own, since PEFT warns of keys that it does not know
_UNSUPPORTED = ("rank_pattern", "alpha_pattern", "modules_to_save")
_TENSOR_NAMES = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "lora_magnitude_vector": "lora_magnitude_vector"}


def write_adapter(model: Decoder, folder: Path, base: str, fetch: Callable[[str], Tensor]) -> None:
    spec = next(iter(adapters(model).values())).spec
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted({path.rpartition(".")[2] for path in adapters(model)}),
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "lora_dropout": spec.dropout,
        "use_dora": spec.dora,
        "use_rslora": spec.rank_stabilised,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, {key: fetch(name) for name, key in file_keys(model, stored=True).items()})
    if model.quantised:
        write_json(folder / _NF4, {**stamp("base_quantization"), "type": "nf4"})


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} is not an adapter: it has no {CONFIG}. Name a run's adapter/ or a checkpoint.")
    config = read_json(folder / CONFIG)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("peft_type") != "LORA" or unsupported:
        what = ", ".join(unsupported) or config.get("peft_type")
        raise UserError(f"The adapter in {folder} uses {what}, but tunekit reads only LoRA and DoRA of one rank.")
    return config


def spec_of(config: dict[str, Any]) -> AdapterSpec:
    """Without dropout, which belongs to a run and not to its result."""
    return AdapterSpec(
        config["r"], config["lora_alpha"], 0, bool(config.get("use_dora")), bool(config.get("use_rslora"))
    )


def needs_nf4(folder: Path) -> bool:
    """Whether the adapter was trained on a quantised base."""
    if found := (folder / _NF4).is_file():
        migrated("base_quantization", read_json(folder / _NF4), folder / _NF4)
    return found


def check_adapter(model: Decoder, folder: Path) -> WeightFiles:
    config, files = read_adapter_config(folder), WeightFiles(folder, [WEIGHTS])
    saved, own = spec_of(config), adapter_spec(model)
    shapes = {key: tuple(model.get_parameter(name).shape) for name, key in file_keys(model).items()}
    if own is None:
        raise UserError(
            f"This model has no adapters, so it cannot start from {folder}. Name that run's model/ as the source."
        )
    if files.shapes != shapes or saved != replace(own, dropout=0):
        raise UserError(
            f"The adapter in {folder} does not fit this model. It has lora_rank {saved.rank} and lora_alpha "
            f"{saved.alpha} on {config['target_modules']} of {config.get('base_model_name_or_path')}, with "
            f"use_dora={saved.dora} and use_rslora={saved.rank_stabilised}. Set the same under 'model'."
        )
    return files


def file_keys(model: Decoder, *, stored: bool = False) -> dict[str, str]:
    """For each parameter of the adapter, its name in `WeightFiles`, or as it is `stored`."""
    return {
        f"{path}.{name}": f"base_model.model.{stored_name(path, model.spec) if stored else path}.{_TENSOR_NAMES[name]}"
        for path, layer in adapters(model).items()
        for name, _ in layer.named_parameters()
        if name in _TENSOR_NAMES
    }
