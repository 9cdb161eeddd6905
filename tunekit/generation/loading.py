"""Opens a model, an adapter, or a run at any of its checkpoints, for generation."""

from pathlib import Path
from typing import Any

import torch

from tunekit.adapters.lora import adapters, add_lora
from tunekit.checkpoint import HFCheckpointer, peft
from tunekit.checkpoint.state import checkpoint_path, damage, intact_checkpoints, read_state, saved_steps
from tunekit.data import chat_tokenizer
from tunekit.disk import user_path
from tunekit.errors import UserError
from tunekit.generation.generator import Generator
from tunekit.hub import model_folder
from tunekit.models.builders import empty_decoder
from tunekit.modules.backend import absence, choose_backend
from tunekit.parallel.memory import available_memory
from tunekit.recorded import recorded_settings
from tunekit.text import read_json


def load_generator(
    source: str | Path, *, checkpoint: int | str | None = None, device: str = "auto", dtype: str = "auto"
) -> Generator:
    """`source` is a run's folder, an adapter, a model's folder or a hub id. `checkpoint` is a step or "best".

    With `dtype` "auto", a CPU takes fp32 where that fits easily, and everything else bf16.
    """
    if (settings := recorded_settings(run := user_path(source))) is not None:
        source = _weights_of(run, checkpoint)
    elif checkpoint is not None:
        raise UserError(f"{source} is not a run's folder, so it has no checkpoint '{checkpoint}'.")
    elif not (run / "config.json").exists() and (inside := sorted(run.glob("*/metrics.jsonl"))):
        raise UserError(f"{source} holds runs, but is not one itself. Did you mean {inside[-1].parent}?")
    folder = model_folder(source)
    adapter = peft.read_adapter_config(folder) if (folder / peft.CONFIG).is_file() else None
    base, settings = _base_of(folder) if adapter else str(source), settings or {}
    if _has_moved(base) and settings.get("base_model"):  # correcting config.yaml is then enough
        base = settings["base_model"]

    model = empty_decoder(base).requires_grad_(False)
    backend = choose_backend(device, dtype)
    if reason := absence(backend.device):
        raise UserError(reason)
    size = 4 * sum(each.numel() for each in model.parameters())
    if dtype == "auto" and backend.device.type == "cpu" and 2 * size < (available_memory(backend.device) or 0):
        backend = choose_backend(device, "fp32")
    if adapter:
        add_lora(model, adapter["target_modules"], adapter["r"], adapter["lora_alpha"], dropout=0)
    HFCheckpointer(base).load(model, backend.device, backend.weights)
    if adapter:
        for layer in adapters(model).values():
            layer.initialise(torch.Generator())
        peft.load_adapter(model, folder)
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    tokenizer = chat_tokenizer(folder if has_tokenizer else base, start_date=settings.get("start_date"))
    return Generator(model, backend, tokenizer, _system_prompt(settings))


def _weights_of(run: Path, checkpoint: int | str | None) -> Path:
    steps = saved_steps(run)
    if checkpoint in (None, "final"):
        findings = read_json(path) if (path := run / "report.json").is_file() else {}
        # While a finished run is taken further, its checkpoints are ahead of its adapter.
        if (adapter := run / "adapter").is_dir() and (findings.get("finished", True) or not steps):
            # The adapter is exact, where merging into bf16 rounds; but it needs its base, which may have moved.
            return run / "model" if _has_moved(_base_of(adapter)) and (run / "model").is_dir() else adapter
    if checkpoint in (None, "final", "best"):
        if (newest := next(intact_checkpoints(run), None)) is None:
            raise UserError(f"The run in {run} has no usable checkpoint yet.")
        if checkpoint != "best":
            return newest
        if (checkpoint := read_state(newest, "best_step")["best_step"]) is None:
            raise UserError(
                f"The run in {run} has no best checkpoint, since it did not validate. Name a step: {steps}."
            )
    if not str(checkpoint).isdecimal() or int(checkpoint or 0) not in steps:
        raise UserError(f"The run in {run} has no checkpoint '{checkpoint}'. Choose best, or one of the steps {steps}.")
    if fault := damage(path := checkpoint_path(run, int(checkpoint or 0))):
        raise UserError(f"The checkpoint {path} is damaged ({fault}). Choose another of the steps {steps}.")
    return path


def _base_of(adapter: Path) -> str:
    return str(peft.read_adapter_config(adapter)["base_model_name_or_path"])


def _has_moved(base: str) -> bool:
    return Path(base).is_absolute() and not Path(base).exists()


def _system_prompt(settings: dict[str, Any]) -> str | None:
    dataset = settings.get("dataset")
    return dataset.get("new_system_prompt") if isinstance(dataset, dict) else None
