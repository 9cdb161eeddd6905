"""Opens a model, an adapter, or a run at any of its checkpoints."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunekit.adapters.swap import add_adapters
from tunekit.checkpoint import HFCheckpointer, peft
from tunekit.checkpoint.state import UNSHARDED, damage, intact_checkpoints, read_state, saved_checkpoints
from tunekit.data import chat_tokenizer
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.disk import user_path
from tunekit.errors import UserError
from tunekit.generation.generator import Generator
from tunekit.hub import model_folder
from tunekit.models.builders import empty_decoder
from tunekit.models.decoder import Decoder
from tunekit.models.meta import model_settings
from tunekit.ops.backend import Backend, absence, choose_backend
from tunekit.ops.device_memory import available_memory
from tunekit.recorded import recorded_settings
from tunekit.text import read_json


@dataclass(frozen=True)
class Trained:
    """A model in memory, with the settings of the run that made it, if one did."""

    model: Decoder
    backend: Backend
    tokenizer: ChatTokenizer
    checkpointer: HFCheckpointer
    settings: dict[str, Any]
    adapter: Path | None  # where it is saved

    @property
    def system_prompt(self) -> str | None:
        dataset = self.settings.get("dataset")
        return dataset.get("new_system_prompt") if isinstance(dataset, dict) else None

    @property
    def checkpoint_step(self) -> int | None:
        """None for a run's final weights."""
        found = re.fullmatch(rf"step_(\d+)(?:{UNSHARDED})?", Path(self.adapter or self.checkpointer.source).name)
        return int(found[1]) if found else None

    def load(self) -> None:
        self.checkpointer.load(self.model, self.backend.device, self.backend.weights)

    def generator(self) -> Generator:
        return Generator(self.model, self.backend, self.tokenizer, self.system_prompt)


def load_generator(
    source: str | Path,
    *,
    checkpoint: int | str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    checkpoint_files: list[str] | None = None,
    tokenizer: ChatTokenizer | None = None,
) -> Generator:
    """`source` is a run's folder, an adapter, a model's folder or a hub id. `checkpoint` is a step or "best".

    With `dtype` "auto", a CPU takes fp32 where that fits easily, and everything else bf16. `checkpoint_files`
    names a model's weight files, and `tokenizer` replaces its own.
    """
    trained = describe_trained(source, checkpoint, device, dtype, checkpoint_files, tokenizer)
    trained.load()
    return trained.generator()


def describe_trained(
    source: str | Path,
    checkpoint: int | str | None,
    device: str,
    dtype: str | None,
    checkpoint_files: list[str] | None = None,
    tokenizer: ChatTokenizer | None = None,
) -> Trained:
    """The model is still on the meta device. With no `dtype`, it takes the one that it was trained or stored in."""
    if (settings := recorded_settings(run := user_path(source))) is not None:
        source = _weights_of(run, checkpoint)
    elif checkpoint is not None:
        raise UserError(f"{source} is not a run's folder, so it has no checkpoint '{checkpoint}'.")
    elif not (run / "config.json").exists() and (inside := sorted(run.glob("*/metrics.jsonl"))):
        raise UserError(f"{source} holds runs, but is not one itself. Did you mean {inside[-1].parent}?")
    elif run.name == "checkpoints" and recorded_settings(run.parent) is not None:
        raise UserError(f"{source} holds a run's checkpoints. Name one of them, or the run: {run.parent}")
    else:
        settings = _settings_around(run.resolve())
    folder = model_folder(source)
    is_adapter = (folder / peft.CONFIG).is_file() and not checkpoint_files  # torchtune saves both in one folder
    adapter = peft.read_adapter_config(folder) if is_adapter else None
    base, settings = _base_of(folder) if adapter else str(source), settings or {}
    if _has_moved(base) and settings.get("base_model"):  # correcting config.yaml is then enough
        base = settings["base_model"]

    model = empty_decoder(base, quantised=peft.needs_nf4(folder)).requires_grad_(False)
    dtype = dtype or settings.get("dtype", "auto").replace("auto", "") or _stored_dtype(base)
    backend = choose_backend(device, dtype)
    if reason := absence(backend.device):
        raise UserError(reason)
    size = 4 * sum(each.numel() for each in model.parameters())
    if dtype == "auto" and backend.device.type == "cpu" and 2 * size < (available_memory(backend.device) or 0):
        backend = choose_backend(device, "fp32")
    if adapter:
        add_adapters(model, adapter["target_modules"], peft.spec_of(adapter))
    has_tokenizer = (folder / "tokenizer_config.json").is_file()
    length = (settings.get("tokenizer") or {}).get("max_seq_len")  # so that evaluators cut as they did in the run
    tokenizer = tokenizer or chat_tokenizer(
        folder if has_tokenizer else base, max_seq_len=length, start_date=settings.get("start_date")
    )
    if adapter:  # its base's folder may hold several models
        checkpoint_files = (settings.get("checkpointer") or {}).get("checkpoint_files")
    checkpointer = HFCheckpointer(
        base, checkpoint_files=checkpoint_files, adapter_checkpoint=folder if adapter else None
    )
    return Trained(model, backend, tokenizer, checkpointer, settings, checkpointer.first_adapter)


def _settings_around(folder: Path) -> dict[str, Any] | None:
    """Those of the run that the folder is a part of, if it is."""
    if folder.parent.name == "checkpoints":
        return recorded_settings(folder.parent.parent)
    return recorded_settings(folder.parent) if folder.name in ("adapter", "model") and folder.is_dir() else None


def _stored_dtype(base: str) -> str:
    config = model_settings(model_folder(base))
    return {"float16": "fp16", "float32": "fp32"}.get(config.get("dtype") or config.get("torch_dtype", ""), "bf16")


def _weights_of(run: Path, checkpoint: int | str | None) -> Path:
    paths = dict(reversed(saved_checkpoints(run)))
    steps = list(paths)
    if checkpoint in (None, "final"):
        findings: dict[str, Any] = {"finished": not (run / "report.json").exists()}
        with suppress(UserError):  # if it is damaged, the newest checkpoint is the safe choice
            findings = read_json(run / "report.json")
        # While a finished run is taken further, its checkpoints are ahead of its adapter.
        if findings.get("finished", True) or not steps:
            adapter, model = run / "adapter", run / "model"
            # The adapter is exact, where merging into bf16 rounds; but it needs its base, which may have moved.
            if adapter.is_dir() and not (model.is_dir() and _has_moved(_base_of(adapter))):
                return adapter
            if model.is_dir():
                return model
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
        raise UserError(f"The run in {run} has no checkpoint '{checkpoint}'. Choose one of the steps {steps}.")
    if fault := damage(path := paths[int(checkpoint or 0)]):
        raise UserError(f"The checkpoint {path} is damaged ({fault}). Choose another of the steps {steps}.")
    return path


def _base_of(adapter: Path) -> str:
    return str(peft.read_adapter_config(adapter)["base_model_name_or_path"])


def _has_moved(base: str) -> bool:
    return Path(base).is_absolute() and not Path(base).exists()
