"""Moves this process's part of a model from the meta device to the real one."""

import copy
from functools import partial

import torch

from tunekit.checkpoint import HFCheckpointer
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend
from tunekit.parallel.memory import is_out_of_memory
from tunekit.parallel.placement import Placement
from tunekit.parallel.planning import Chosen
from tunekit.parallel.startup import agreed, needs_trial, working_backend


def load_placed(
    model: Decoder, checkpointer: HFCheckpointer, chosen: Chosen, backend: Backend, seed: int
) -> tuple[Placement, Backend]:
    """Where its pieces are, and as much of `backend` as works for it."""
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device.index or 0)
    load = partial(checkpointer.load, device=backend.device, dtype=backend.weights, seed=seed)
    try:
        if chosen.split and needs_trial(backend):  # on two whole layers, so that a failure blocks no one
            sample = copy.deepcopy(model)
            sample.stage = sorted({0, sample.spec.layers - 1})
            load(sample, fingerprint=False)
            backend = working_backend(sample, backend, chosen.recompute)
            del sample
        if chosen.split:
            backend = agreed(backend)
        placement = Placement(model, chosen, backend)
        load(model, place=placement.place)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        fix = "Use" if model.quantised else "Train LoRA with model.quantize_base=true, or use"
        raise UserError(
            f"The weights alone do not fit on {backend.device}. {fix} more devices or a smaller model."
        ) from error
    placement.survey()
    return placement, backend if chosen.split else working_backend(model, backend, chosen.recompute)
