"""Finds the checkpoint that a run goes on from, and restores a trainer from it."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from tunekit.checkpoint.peft import check_adapter, file_keys
from tunekit.checkpoint.pieces import Box
from tunekit.checkpoint.state import (
    damage,
    intact_checkpoints,
    read_optimizer,
    read_state,
    saved_checkpoints,
)
from tunekit.checkpoint.weights import WeightFiles
from tunekit.disk import remove
from tunekit.errors import UserError
from tunekit.parallel.layouts import Layout
from tunekit.recorded import recorded_settings
from tunekit.terminal import note
from tunekit.training.identity import refuse_changes
from tunekit.training.snapshot import asked_plan, parameter_names, stateful

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer

_STOPPING_RULES = ("early_stopping_patience", "best_metric", "hooks")


def find_checkpoint(trainer: Trainer) -> Path | None:
    """The checkpoint to go on from, if there is one. Nothing is changed yet."""
    folder = trainer.folder
    path = next(intact_checkpoints(folder.path), None) if folder.resume else None
    if path is None and folder.resume:
        _refuse_to_start_afresh(trainer)
    if path is None and (path := folder.load_path) and (fault := damage(path)):
        raise UserError(f"load_path {path} is not an intact checkpoint ({fault}). Name a folder in checkpoints/.")
    if path:
        state = read_state(path, "step", "settings", "fingerprints")
        refuse_changes(trainer, state["settings"], state["fingerprints"], path.parent.parent)
        if state["step"] > trainer.total_steps:
            raise UserError(f"{path} is past this run's {trainer.total_steps} steps. Raise max_steps or epochs.")
    return path


def _refuse_to_start_afresh(trainer: Trainer) -> None:
    """Unless it is the same run, which died before its first checkpoint, or one that may be overwritten."""
    folder = trainer.folder
    if folder.resume is True:
        raise UserError(
            f"There is nothing to resume: {folder.path} has no usable checkpoint. Check output_dir, "
            "or set resume_from_checkpoint=auto to start afresh in that case."
        )
    if not folder.may_overwrite:
        settings = recorded_settings(folder.path)
        is_foreign = settings is None and (folder.path / "config.yaml").exists()
        folder.refuse_if_used(None if is_foreign else ("adapter", "model"))
        refuse_changes(trainer, settings or {}, {}, folder.path)


def earlier_plan(trainer: Trainer, path: Path) -> dict[str, Any] | None:
    """What the run chose before, if it is asked the same. Other micro-batches would round and draw differently."""
    if not path.is_dir():
        raise UserError(
            f"This machine cannot see {path}. To resume, the run's folder must be on a disk that all share."
        )
    plan, now = read_state(path, "plan")["plan"], asked_plan(trainer)
    is_same = all(plan["asked"][key] == now[key] for key in now.keys() - {"kernels", *vars(Layout())})
    return dict(plan["chosen"]) | {"kernels": now["kernels"]} if is_same else None


def restore(trainer: Trainer, path: Path) -> None:
    state = read_state(path)
    refuse_changes(trainer, state["settings"], state["fingerprints"], path.parent.parent)  # now with the weights
    _restore_weights(trainer, path, state["weights"])
    _restore_optimizer(trainer, path, state)
    for name, part in stateful(trainer).items():
        if name in state["hooks"]:
            part.load_state_dict(state["hooks"][name])
    trainer.engine.loss_scale = replace(trainer.engine.loss_scale, **state.get("loss_scale", {}))
    trainer.step, trainer.skipped, trainer.best_step = state["step"], state["skipped"], state["best_step"]
    same_rules = all(state["settings"].get(key) == trainer.folder.settings.get(key) for key in _STOPPING_RULES)
    trainer.stopping = state["stopping"] and same_rules and state["total_steps"] == trainer.total_steps
    trainer.findings = state["findings"] | trainer.findings
    trainer.metrics = {"step": trainer.step}
    note(f"Resuming from {path}." + " The run had ended there, so only its outputs are written." * trainer.is_last_step)


def clear_the_way(trainer: Trainer, checkpoint: Path | None) -> None:
    """Delete unfinished writes, and what is overwritten. Damaged checkpoints ahead would count as the newest."""
    run, overwrites = trainer.folder.path, trainer.folder.may_overwrite
    if overwrites and not (checkpoint and checkpoint.resolve().is_relative_to(run.resolve())):
        trainer.folder.erase()
    for path in (run / "checkpoints").glob(".step_*"):
        remove(path)
    for step, path in saved_checkpoints(run):
        if step > trainer.step and overwrites and checkpoint == trainer.folder.load_path:
            remove(path)
        elif step > trainer.step:
            remove(aside := path.with_name(f"damaged_{path.name}"))
            path.rename(aside)


@torch.no_grad()
def _restore_weights(trainer: Trainer, path: Path, beside_adapter: dict[str, torch.Tensor]) -> None:
    placement = trainer.engine.placement
    keys, model_files = file_keys(placement.outline), cache(lambda: WeightFiles(path))
    adapter_files = check_adapter(placement.outline, path) if keys else None
    for name, piece in placement.trained.items():
        box = placement.boxes[name]
        if adapter_files and name in keys:
            piece.copy_(adapter_files.read(keys[name], box))
        elif name in beside_adapter:
            piece.copy_(beside_adapter[name][box.within(Box.whole(beside_adapter[name].shape))])
        else:
            piece.copy_(model_files().read(name, box))


def _restore_optimizer(trainer: Trainer, path: Path, state: dict[str, Any]) -> None:
    placement = trainer.engine.placement
    indices = {name: index for index, name in enumerate(parameter_names(trainer))}
    current = trainer.optimizer.state_dict()["param_groups"]
    groups = [
        now | saved | {key: now[key] for key in ("params", "fused", "foreach") if key in now}
        for saved, now in zip(state["param_groups"], current, strict=True)
    ]
    shapes = {name: each.shape for name, each in placement.outline.named_parameters()}
    by_name = read_optimizer(path, {name: placement.boxes[name] for name in indices}, shapes)
    by_index = {indices[name]: value for name, value in by_name.items()}
    trainer.optimizer.load_state_dict({"state": by_index, "param_groups": groups})
    if (scheduler := trainer.scheduler) is not None:
        scheduler.load_state_dict(state["schedule"])
        if isinstance(scheduler, LambdaLR):  # the next rate was worked out for the run's old length
            for group, first, multiplier in zip(
                trainer.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
            ):
                group["lr"] = first * multiplier(scheduler.last_epoch)
