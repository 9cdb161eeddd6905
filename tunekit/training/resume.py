"""A trainer's state, into a checkpoint and back.

The data position and the random state follow from the seed and the step, so those two are all that is kept of them.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.checkpoint.huggingface import Fetch, base_weights
from tunekit.checkpoint.peft import check_adapter, file_keys
from tunekit.checkpoint.pieces import Box
from tunekit.checkpoint.state import (
    UNSHARDED,
    checkpoint_path,
    checksums,
    damage,
    intact_checkpoints,
    read_optimizer,
    read_state,
    saved_checkpoints,
    write_optimizer_pieces,
    write_state,
)
from tunekit.checkpoint.weights import WeightFiles, write_pieces
from tunekit.disk import publishing, remove, sync
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.parallel.layouts import Layout
from tunekit.recorded import recorded_settings
from tunekit.terminal import note
from tunekit.training.identity import contents, refuse_changes

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer

_STOPPING_RULES = ("early_stopping_patience", "best_metric", "hooks")


def save_checkpoint(trainer: Trainer, kind: str = "") -> None:
    """Every process calls this, and only the leader raises if a write fails.

    The folder is also an adapter or a model, with its tokenizer, so any checkpoint can be tried or served.
    """
    placement, checkpointer, tokenizer = trainer.engine.placement, trainer.checkpointer, trainer.tokenizer
    model, path = placement.outline, checkpoint_path(trainer.folder.path, trainer.step, kind)
    split = placement.layout.split
    with ExitStack() as stack:
        folder = None
        try:
            folder = stack.enter_context(publishing(path)) if world.is_leader() else None
        finally:
            folder = world.gathered(folder)[0]
        if folder is None:
            return
        pieces = world.gathered(_write_pieces(trainer, folder, weights=not kind) if split else {})
        with placement.gathering() as fetch:
            if not world.is_leader():
                return
            if failure := next((each for each in pieces if isinstance(each, OSError)), None):
                raise failure
            state, known = state_of(trainer), ChainMap(*(each for each in pieces if isinstance(each, dict)))
            if fetch and kind == UNSHARDED:
                state, known = state | _joined(model, folder, fetch), ChainMap()
            if adapters(model):
                checkpointer.save_adapter(model, folder, fetch)
            elif split and not kind:
                checkpointer.save_config(model, folder, tokenizer.stop_ids, torch.float32)
            else:
                checkpointer.save_model(model, folder, tokenizer.stop_ids, torch.float32, fetch)
        tokenizer.save(folder, json_only=True)
        write_state(folder, state, known)


def _joined(model: Decoder, folder: Path, fetch: Fetch) -> dict[str, Any]:
    """What a whole model's state has, from the optimizer's pieces in the folder, which are then deleted."""
    shapes = {name: each.shape for name, each in model.named_parameters()}
    optimizer = read_optimizer(folder, {name: Box.whole(shape) for name, shape in shapes.items()}, shapes)
    for path in folder.glob("optimizer-*"):
        path.unlink()
    return {"optimizer": optimizer, "weights": {name: fetch(name) for name in _beside_adapter(model)}}


def _beside_adapter(model: Decoder) -> list[str]:
    """The weights that are trained as well as an adapter."""
    return [name for name, each in base_weights(model).items() if each.requires_grad] if adapters(model) else []


def _write_pieces(trainer: Trainer, folder: Path, *, weights: bool) -> dict[str, str] | OSError:
    """This process's files of a split model, and their checksums."""
    placement = trainer.engine.placement
    states = {name: state for name, state in _optimizer_states(trainer).items() if placement.owns(name)}
    model = placement.outline
    names = _beside_adapter(model) if adapters(model) else list(base_weights(model))
    try:
        paths = write_optimizer_pieces(folder, states, placement.boxes)
        if names and weights:
            pieces = {name: trainer.model.get_parameter(name) for name in names if placement.owns(name)}
            paths.append(write_pieces(folder, pieces, placement.boxes))
        for path in paths:
            sync(path)
        return checksums(paths)
    except OSError as error:
        return error


def state_of(trainer: Trainer) -> dict[str, Any]:
    """Less the pieces of a split model."""
    whole = not trainer.engine.chosen.split
    return {
        "step": trainer.step,
        "total_steps": trainer.total_steps,
        "stopping": trainer.stopping,
        "skipped": trainer.skipped,
        "best_step": trainer.best_step,
        "settings": trainer.folder.settings,
        "fingerprints": contents(trainer),
        "plan": {"asked": _asked_plan(trainer), "chosen": _chosen_plan(trainer)},
        "weights": {name: trainer.model.get_parameter(name) for name in _beside_adapter(trainer.model) if whole},
        "optimizer": _optimizer_states(trainer) if whole else {},
        "param_groups": trainer.optimizer.state_dict()["param_groups"],
        "schedule": trainer.scheduler.state_dict() if trainer.scheduler else None,
        "loss_scale": asdict(trainer.engine.loss_scale),
        "hooks": {name: part.state_dict() for name, part in _stateful(trainer).items()},
        "findings": trainer.findings,
    }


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
    plan, now = read_state(path, "plan")["plan"], _asked_plan(trainer)
    is_same = all(plan["asked"][key] == now[key] for key in now.keys() - vars(Layout()).keys())
    return dict(plan["chosen"]) if is_same else None


def restore(trainer: Trainer, path: Path) -> None:
    state = read_state(path)
    refuse_changes(trainer, state["settings"], state["fingerprints"], path.parent.parent)  # now with the weights
    _restore_weights(trainer, path, state["weights"])
    _restore_optimizer(trainer, path, state)
    for name, part in _stateful(trainer).items():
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
    indices = {name: index for index, name in enumerate(_parameter_names(trainer))}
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


def _optimizer_states(trainer: Trainer) -> dict[str, Any]:
    """By the parameter's name, so that any layout can read them."""
    names = _parameter_names(trainer)
    return {names[index]: value for index, value in trainer.optimizer.state_dict()["state"].items()}


def _parameter_names(trainer: Trainer) -> list[str]:
    """In the optimizer's order."""
    names = {parameter: name for name, parameter in trainer.engine.placement.trained.items()}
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
