"""Writes the trained adapter and the merged model."""

import shutil
from pathlib import Path

from tunekit.data.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.parallel.memory import release_freed_memory
from tunekit.terminal import console, gigabytes
from tunekit.training.folder import check_unused, nearest_existing, publishing
from tunekit.training.hook import Hook
from tunekit.training.trainer import Trainer


class Save(Hook):
    """`adapter/` for PEFT and `model/` for transformers, apart, so that no loader applies the update twice."""

    def __init__(self, tokenizer: ChatTokenizer, *, adapter_only: bool = False) -> None:
        self._tokenizer, self._adapter_only = tokenizer, adapter_only

    def check(self, trainer: Trainer) -> None:
        root = _root(trainer)
        check_unused(root, ("adapter", "model"), "checkpointer.output_dir")
        frozen_size = 0 if self._adapter_only else trainer.engine.backend.weights.itemsize
        needed = sum(each.numel() * (4 if each.requires_grad else frozen_size) for each in trainer.model.parameters())
        needed += 2 * len(self._tokenizer.vocabulary.definition)
        if (free := shutil.disk_usage(nearest_existing(root)).free) < needed:
            fix = "" if self._adapter_only else ", or set save_adapter_weights_only=true"
            raise UserError(
                f"The outputs need {gigabytes(needed)}, but the disk of {root} has {gigabytes(free)} free. "
                f"Free some space or choose another output_dir{fix}."
            )

    def on_end(self, trainer: Trainer) -> None:
        release_freed_memory()  # room for a shard of merged weights
        root = _root(trainer)
        with publishing(root / "adapter") as folder:
            trainer.checkpointer.save_adapter(trainer.model, folder)
            self._tokenizer.save(folder)
        console.print(f"Saved the adapter to {root / 'adapter'}")
        if not self._adapter_only:
            with publishing(root / "model") as folder:
                trainer.checkpointer.save_model(trainer.model, folder, self._tokenizer.stop_ids)
                self._tokenizer.save(folder)
            console.print(f"Saved the merged model to {root / 'model'}")


def _root(trainer: Trainer) -> Path:
    return trainer.checkpointer.output_dir or trainer.folder.path
