"""Tries the optimizer and the schedule on a stand-in parameter, so that their faults show before loading."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tunekit.checkpoint.state import pack
from tunekit.errors import UserError
from tunekit.modules.backend import absence


class Rehearsal(NamedTuple):
    scheduler: LRScheduler | None
    state_bytes: int  # that the optimizer keeps for each trained value
    quantises: bool


def rehearse(
    make_optimizer: Callable[..., Optimizer],
    make_schedule: Callable[[Optimizer], LRScheduler | None],
    device: torch.device,
) -> Rehearsal:
    parameter = torch.nn.Parameter(torch.ones(256, 256, device="cpu" if absence(device) else device))
    parameter.grad = torch.ones_like(parameter)
    with _blaming("optimizer"), compiling(False):
        optimizer = make_optimizer([parameter])
        optimizer.step()
    with _blaming("lr_scheduler"), compiling(False):
        if scheduler := make_schedule(optimizer):
            optimizer.step()
            scheduler.step()
    state: dict[str, torch.Tensor] = {}
    pack(optimizer.state[parameter], state, "optimizer")
    state_bytes = round(sum(each.nbytes for each in state.values()) / parameter.numel())
    return Rehearsal(scheduler, state_bytes, any(each.dtype == torch.uint8 for each in state.values()))


def compiling(wanted: bool) -> AbstractContextManager[object]:
    """torchao's optimizers compile themselves, which on a CPU takes minutes and a C++ compiler."""
    return nullcontext() if wanted else torch.compiler.set_stance("force_eager")


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"The {key} cannot take a step: {error}. Check the settings under '{key}'.") from error
