"""What makes a run this run. Resuming with any of it changed would silently give another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunekit import world
from tunekit.adapters.swap import adapter_spec
from tunekit.checkpoint import peft
from tunekit.checkpoint.state import checksums
from tunekit.errors import UserError

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer

# The settings that decide the result. Data, tokenizer and weights are compared by content, so that they may move.
_DECISIVE = (
    *("model", "loss", "optimizer", "lr_scheduler", "clip_grad_norm", "weight_decay_on", "kd_loss", "kd_ratio"),
    *("global_batch_size", "max_steps_per_epoch", "shuffle", "seed"),
)
_INCIDENTAL = ("model.source", "optimizer.fused", "optimizer.foreach", "lr_scheduler.num_training_steps")
_BEHIND_THE_DATA = ("dataset", "tokenizer", "val_fraction", "start_date")
# These decide when processes wait for each other.
_DONE_TOGETHER = (
    *("run_val_every_n_steps", "metrics", "metric_rows", "report_samples"),
    *("log_peak_memory_stats", "save_unsharded_every_n_steps", "dry_run"),
)
_UNSET = "unset"


def contents(trainer: Trainer) -> dict[str, Any]:
    """Fingerprints of what settings only point to. That of the base weights is known once they are loaded."""
    data, spec = trainer.data, adapter_spec(trainer.model)
    known = {
        "the training data": data.dataset.fingerprint(),
        "the chat template": trainer.tokenizer.template_fingerprint(),
        "the base weights": trainer.checkpointer.fingerprint,
        "the frozen model's weights": trainer.engine.reference and trainer.engine.reference.checkpointer.fingerprint,
        # A run from Python may have no settings.
        "the examples in a step": data.global_batch_size,
        "the seed or the order of the rows": [trainer.seed, data.seed, data.shuffle, data.steps_per_epoch],
        "the adapter's rank and alpha": [spec.rank, spec.alpha] if spec else [],
        "the kind of adapter": [spec.dora, spec.rank_stabilised, trainer.model.quantised] if spec else [],
    }
    return {name: value for name, value in known.items() if value is not None}


def refuse_changes(trainer: Trainer, settings: Mapping[str, Any], fingerprints: Mapping[str, Any], run: Path) -> None:
    """`settings` and `fingerprints` are those of the run in the folder `run`."""
    now = contents(trainer)
    changed = [name for name in fingerprints if name in now and now[name] != fingerprints[name]]
    keys = _DECISIVE + (_BEHIND_THE_DATA if "the training data" in changed else ())
    # A key that one side lacks is from another release, whose behaviour is that key's default.
    shared = [key for key in keys if key in settings and key in trainer.folder.settings]
    lines = [line for key in shared for line in _differences(key, settings[key], trainer.folder.settings[key])]
    if lines := [f"{name} changed" for name in changed] + lines:
        raise UserError(
            f"The run in {run} cannot be resumed, because this would be another run:\n  "
            + "\n  ".join(lines)
            + "\nUndo that, or start a new run in another output_dir. To start that from one of these checkpoints, "
            f"name it as {'checkpointer.adapter_checkpoint' if adapter_spec(trainer.model) else 'base_model'}."
        )


def refuse_disagreement(trainer: Trainer) -> None:
    """Each machine reads its own copy of the config, the data and the model."""
    if world.size() == 1:
        return
    adapter = trainer.checkpointer.first_adapter
    facts = contents(trainer) | {
        "the number of steps": trainer.total_steps,
        "the validation data": trainer.validation.fingerprint(),
        "the first adapter": adapter and checksums([adapter / peft.WEIGHTS]),
    }
    settings = {key: trainer.folder.settings.get(key) for key in (*_DECISIVE, *_DONE_TOGETHER)}
    (first, first_settings), *others = world.gathered((facts, settings))
    for rank, (other, other_settings) in enumerate(others, 1):
        changed = [name for name in first if other.get(name) != first[name]]
        changed += [key for key in settings if any(_differences(key, first_settings[key], other_settings[key]))]
        if changed:
            raise UserError(
                f"Ranks 0 and {rank} differ in {', '.join(changed)}. Give every machine the same files and settings."
            )


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key, _UNSET), new.get(key, _UNSET))
    elif old != new and path not in _INCIDENTAL:
        yield f"{path} was {str(old)[:80]}, and is now {str(new)[:80]}"
