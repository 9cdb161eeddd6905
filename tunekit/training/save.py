"""Writes the trained adapter and the merged model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunekit.disk import publishing, remove
from tunekit.errors import UserError
from tunekit.parallel.memory import release_freed_memory
from tunekit.terminal import console
from tunekit.training.hook import Hook
from tunekit.training.trainer import Trainer


class Save(Hook):
    """`adapter/` for PEFT and `model/` for transformers, apart, so that no loader applies the update twice."""

    def __init__(self, *, adapter_only: bool = False) -> None:
        self._adapter_only = adapter_only

    def check(self, trainer: Trainer) -> None:
        root = _root(trainer)
        # Only the run that wrote them may replace them, when it is taken further.
        is_owner = trainer.folder.resume and (trainer.folder.recorded_settings() or {}).get("checkpointer")
        is_owner = is_owner and is_owner.get("output_dir") == trainer.folder.settings["checkpointer"].get("output_dir")
        if (
            root != trainer.folder.path
            and not is_owner
            and any((root / name).exists() for name in ("adapter", "model"))
        ):
            raise UserError(f"{root} already holds adapter/ or model/. Set checkpointer.output_dir to a new folder.")
        frozen_size = 0 if self._adapter_only else trainer.engine.backend.weights.itemsize
        size = sum(each.numel() * (4 if each.requires_grad else frozen_size) for each in trainer.model.parameters())
        trainer.folder.reserve(size + 4 * len(trainer.tokenizer.vocabulary.definition), root)

    def on_end(self, trainer: Trainer) -> None:
        release_freed_memory()  # room for a shard of merged weights
        with _writing(trainer, "adapter") as folder:
            trainer.checkpointer.save_adapter(trainer.model, folder)
        if self._adapter_only:
            remove(_root(trainer) / "model")  # that of a shorter run would no longer match the adapter
            return
        with _writing(trainer, "model") as folder:
            trainer.checkpointer.save_model(trainer.model, folder, trainer.tokenizer.stop_ids)


def _root(trainer: Trainer) -> Path:
    return trainer.checkpointer.output_dir or trainer.folder.path


@contextmanager
def _writing(trainer: Trainer, name: str) -> Iterator[Path]:
    path = _root(trainer) / name
    try:
        with publishing(path) as folder:
            yield folder
            trainer.tokenizer.save(folder)
    except OSError as error:
        raise UserError(
            f"Could not write {path}: {error.strerror or error}. Make room. {trainer.folder.how_to_resume()}"
        ) from error
    console.print(f"Saved {path}")
