"""Writes a trainer's state into a checkpoint.

The data position and the random state follow from the seed and the step, so those two are all that is kept of them.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.checkpoint.huggingface import Fetch, base_weights
from tunekit.checkpoint.pieces import Box
from tunekit.checkpoint.state import (
    UNSHARDED,
    checkpoint_path,
    checksums,
    read_optimizer,
    write_optimizer_pieces,
    write_state,
)
from tunekit.checkpoint.weights import stored_name, write_pieces
from tunekit.disk import publishing, sync
from tunekit.models.decoder import Decoder
from tunekit.training.identity import contents

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer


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
            owned = {stored_name(name, model.spec): name for name in names if placement.owns(name)}
            pieces: dict[str, Tensor] = {key: trainer.model.get_parameter(name) for key, name in owned.items()}
            boxes = {key: placement.boxes[name] for key, name in owned.items()}
            if world.is_leader() and not adapters(model):
                for key, shape in trainer.checkpointer.unused(model).items():
                    pieces[key], boxes[key] = trainer.checkpointer.files.read(key), Box.whole(shape)
            paths.append(write_pieces(folder, pieces, boxes))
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
        "plan": {"asked": asked_plan(trainer), "chosen": _chosen_plan(trainer)},
        "weights": {name: trainer.model.get_parameter(name) for name in _beside_adapter(trainer.model) if whole},
        "optimizer": _optimizer_states(trainer) if whole else {},
        "param_groups": trainer.optimizer.state_dict()["param_groups"],
        "schedule": trainer.scheduler.state_dict() if trainer.scheduler else None,
        "loss_scale": asdict(trainer.engine.loss_scale),
        "hooks": {name: part.state_dict() for name, part in stateful(trainer).items()},
        "findings": trainer.findings,
    }


def _optimizer_states(trainer: Trainer) -> dict[str, Any]:
    """By the parameter's name, so that any layout can read them."""
    names = parameter_names(trainer)
    return {names[index]: value for index, value in trainer.optimizer.state_dict()["state"].items()}


def parameter_names(trainer: Trainer) -> list[str]:
    """In the optimizer's order."""
    names = {parameter: name for name, parameter in trainer.engine.placement.trained.items()}
    return [names[parameter] for group in trainer.optimizer.param_groups for parameter in group["params"]]


def stateful(trainer: Trainer) -> dict[str, Any]:
    """The hooks that have state, and the objective if it has, by their classes' names."""
    seen: Counter[str] = Counter()
    parts = {}
    for part in (trainer.objective, *trainer.hooks):
        if hasattr(part, "state_dict"):
            seen[name := type(part).__name__] += 1
            parts[name if seen[name] == 1 else f"{name}.{seen[name]}"] = part
    return parts


def asked_plan(trainer: Trainer) -> dict[str, Any]:
    return asdict(trainer.engine.plan) | {"device": trainer.engine.backend.device.type}


def _chosen_plan(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer.engine.chosen, name) for name in asdict(trainer.engine.plan)}
