"""Tries the optimizer and the schedule on a stand-in parameter, so that their faults show before loading."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tunekit.checkpoint.state import pack
from tunekit.errors import UserError
from tunekit.ops.backend import absence


class Rehearsal(NamedTuple):
    scheduler: LRScheduler | None
    state_bytes: int  # that the optimizer keeps for each trained value
    quantises: bool
    elementwise: bool  # a piece of a weight gets the update that it would as a part of the whole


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
    with _blaming("optimizer"), compiling(False):
        whole, half = (_updated(make_optimizer, rows, parameter.device) for rows in (128, 64))
    quantises = any(each.dtype == torch.uint8 for each in state.values())
    return Rehearsal(scheduler, state_bytes, quantises, bool((whole[:64] - half).norm() <= 1e-3 * half.norm()))


def _updated(make_optimizer: Callable[..., Optimizer], rows: int, device: torch.device) -> torch.Tensor:
    """The first `rows` of a zero weight, after two steps. Its later rows have larger gradients."""
    parameter = torch.nn.Parameter(torch.zeros(rows, 256, device=device))
    optimizer, random = make_optimizer([parameter]), torch.Generator().manual_seed(0)
    for _ in range(2):
        parameter.grad = (torch.randn(128, 256, generator=random).cumsum(0))[:rows].to(device)
        optimizer.step()
    return parameter.detach()


def compiling(wanted: bool) -> AbstractContextManager[object]:
    """torchao's optimizers compile themselves, which on a CPU takes minutes and a C++ compiler."""
    return nullcontext() if wanted else torch.compiler.set_stance("force_eager")


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"The {key} cannot take a step: {error}. Check the settings under '{key}'.") from error
