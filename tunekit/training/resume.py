"""A trainer's state, into a checkpoint and back.

The data position and the random state follow from the seed and the step, so those two are all that is kept of them.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from tunekit.adapters.swap import adapters
from tunekit.checkpoint.huggingface import base_weights
from tunekit.checkpoint.state import checkpoint_path, intact_checkpoints, read_state, saved_steps, write_state
from tunekit.disk import publishing, remove
from tunekit.errors import UserError
from tunekit.recorded import recorded_settings
from tunekit.terminal import note
from tunekit.training.identity import contents, refuse_changes

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer

_STOPPING_RULES = ("early_stopping_patience", "best_metric", "hooks")


def save_checkpoint(trainer: Trainer) -> Path:
    """The folder is also a PEFT adapter or a model, with its tokenizer, so any checkpoint can be tried or served."""
    path = checkpoint_path(trainer.folder.path, trainer.step)
    with publishing(path) as folder:
        trainer.checkpointer.save_trained(trainer.model, folder, trainer.tokenizer.stop_ids)
        trainer.tokenizer.save(folder, json_only=True)
        write_state(folder, state_of(trainer))
    return path


def state_of(trainer: Trainer) -> dict[str, Any]:
    optimizer, names = trainer.optimizer.state_dict(), _parameter_names(trainer)
    beside_adapter = base_weights(trainer.model) if adapters(trainer.model) else {}
    return {
        "step": trainer.step,
        "total_steps": trainer.total_steps,
        "stopping": trainer.stopping,
        "skipped": trainer.skipped,
        "best_step": trainer.best_step,
        "settings": trainer.folder.settings,
        "fingerprints": contents(trainer),
        "plan": {"asked": _asked_plan(trainer), "chosen": _chosen_plan(trainer)},
        "weights": {key: value for key, value in beside_adapter.items() if value.requires_grad},
        # By the parameter's name and whole, so that any layout of devices can read it.
        "optimizer": {names[index]: value for index, value in optimizer["state"].items()},
        "param_groups": optimizer["param_groups"],
        "schedule": trainer.scheduler.state_dict() if trainer.scheduler else None,
        "loss_scale": asdict(trainer.engine.loss_scale),
        "hooks": {name: part.state_dict() for name, part in _stateful(trainer).items()},
        "findings": trainer.findings,
    }


def find_checkpoint(trainer: Trainer) -> Path | None:
    """The checkpoint to resume from, if the run resumes. Nothing is changed yet."""
    folder = trainer.folder
    if not folder.resume:
        return None
    if path := next(intact_checkpoints(folder.path), None):
        state = read_state(path, "step", "settings", "fingerprints")
        refuse_changes(trainer, state["settings"], state["fingerprints"])
        if state["step"] > trainer.total_steps:
            raise UserError(f"{path} is past this run's {trainer.total_steps} steps. Raise max_steps or epochs.")
        return path
    if folder.resume is True:
        raise UserError(
            f"There is nothing to resume: {folder.path} has no usable checkpoint. Check output_dir, "
            "or set resume_from_checkpoint=auto to start afresh in that case."
        )
    # The same run may start again where it died before its first checkpoint.
    settings = recorded_settings(folder.path)
    is_foreign = settings is None and (folder.path / "config.yaml").exists()
    folder.refuse_if_used(None if is_foreign else ("adapter", "model"))
    refuse_changes(trainer, settings or {}, {})
    return None


def restore(trainer: Trainer, path: Path) -> None:
    if not path.is_dir():
        raise UserError(
            f"This machine cannot see {path}. To resume, the run's folder must be on a disk that all share."
        )
    state = read_state(path)
    refuse_changes(trainer, state["settings"], state["fingerprints"])  # again, now that the weights are known
    trainer.checkpointer.load_trained(trainer.model, path)
    with torch.no_grad():
        for key, value in state["weights"].items():
            trainer.model.get_parameter(key).copy_(value)
    _restore_optimizer(trainer, state)
    for name, part in _stateful(trainer).items():
        if name in state["hooks"]:
            part.load_state_dict(state["hooks"][name])
    # Other micro-batches would round and draw differently.
    if {"replicate": 1} | state["plan"]["asked"] == _asked_plan(trainer):
        trainer.engine.chosen = replace(trainer.engine.chosen, **state["plan"]["chosen"])
    trainer.engine.loss_scale = replace(trainer.engine.loss_scale, **state.get("loss_scale", {}))
    trainer.step, trainer.skipped, trainer.best_step = state["step"], state["skipped"], state["best_step"]
    same_rules = all(state["settings"].get(key) == trainer.folder.settings.get(key) for key in _STOPPING_RULES)
    trainer.stopping = state["stopping"] and same_rules and state["total_steps"] == trainer.total_steps
    trainer.findings = state["findings"] | trainer.findings
    trainer.metrics = {"step": trainer.step}
    note(f"Resuming from {path}." + " The run had ended there, so only its outputs are written." * trainer.is_last_step)


def clear_the_way(trainer: Trainer) -> None:
    """Delete unfinished writes, and rename damaged checkpoints that lie ahead, which would count as the newest."""
    for path in (trainer.folder.path / "checkpoints").glob(".step_*"):
        remove(path)
    for step in saved_steps(trainer.folder.path):
        if step > trainer.step:
            path = checkpoint_path(trainer.folder.path, step)
            remove(aside := path.with_name(f"damaged_{path.name}"))
            path.rename(aside)


def _restore_optimizer(trainer: Trainer, state: dict[str, Any]) -> None:
    indices = {name: index for index, name in enumerate(_parameter_names(trainer))}
    current = trainer.optimizer.state_dict()["param_groups"]
    groups = [
        now | saved | {key: now[key] for key in ("params", "fused", "foreach") if key in now}
        for saved, now in zip(state["param_groups"], current, strict=True)
    ]
    by_index = {indices[name]: value for name, value in state["optimizer"].items()}
    trainer.optimizer.load_state_dict({"state": by_index, "param_groups": groups})
    if (scheduler := trainer.scheduler) is not None:
        scheduler.load_state_dict(state["schedule"])
        if isinstance(scheduler, LambdaLR):  # the next rate was worked out for the run's old length
            for group, first, multiplier in zip(
                trainer.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
            ):
                group["lr"] = first * multiplier(scheduler.last_epoch)


def _parameter_names(trainer: Trainer) -> list[str]:
    """In the optimizer's order."""
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [names[parameter] for group in trainer.optimizer.param_groups for parameter in group["params"]]


def _stateful(trainer: Trainer) -> dict[str, Any]:
    """The hooks that have state, and the objective if it has, by their classes' names."""
    seen: Counter[str] = Counter()
    parts = {}
    for part in (trainer.objective, *trainer.hooks):
        if hasattr(part, "state_dict"):
            seen[name := type(part).__name__] += 1
            parts[name if seen[name] == 1 else f"{name}.{seen[name]}"] = part
    return parts


def _asked_plan(trainer: Trainer) -> dict[str, Any]:
    return asdict(trainer.engine.plan) | {"device": trainer.engine.backend.device.type}


def _chosen_plan(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer.engine.chosen, name) for name in asdict(trainer.engine.plan)}
