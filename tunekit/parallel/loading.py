"""Moves this process's part of a model from the meta device to the real one."""

import torch

from tunekit.checkpoint import HFCheckpointer
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.ops.backend import Backend, is_out_of_memory
from tunekit.parallel.kernels import agreed
from tunekit.parallel.placement import Placement
from tunekit.parallel.planning import Chosen


def load_placed(
    model: Decoder, checkpointer: HFCheckpointer, chosen: Chosen, backend: Backend, seed: int
) -> tuple[Placement, Backend]:
    """Where its pieces are, and the backend that its processes agree on."""
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device.index or 0)
    try:
        backend = agreed(backend) if chosen.split else backend
        placement = Placement(model, chosen, backend)
        checkpointer.load(model, backend.device, backend.weights, seed, place=placement.place)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        fix = "Use" if model.quantised else "Train LoRA with model.quantize_base=true, or use"
        raise UserError(
            f"The weights alone do not fit on {backend.device}. {fix} more devices or a smaller model."
        ) from error
    placement.survey()
    return placement, backend
