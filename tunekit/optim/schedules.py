"""Schedules that know the length of the run.

Each begins with a linear rise over `num_warmup_steps`, or else over `warmup_ratio` of the run, rounded up, or else
over 5% of it. The first update has a rate above zero, unless `start_at_zero` asks for the ramp of torchtune and
transformers.
"""

import math
from collections.abc import Callable
from typing import Annotated

from annotated_types import Ge, Le
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARMUP_SHARE = 0.05
_Steps = Annotated[int, Ge(0)] | None
_Ratio = Annotated[float, Ge(0), Le(1)] | None


class WarmupSchedule(LambdaLR):
    warmup_steps = 0  # for the pre-flight report


def cosine_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    num_warmup_steps: _Steps = None,
    num_cycles: Annotated[float, Ge(0)] = 0.5,
    start_at_zero: bool = False,
    warmup_ratio: _Ratio = None,
) -> LambdaLR:
    """After the rise, a cosine towards zero."""

    def cosine(progress: float) -> float:
        return 0.5 * (1 + math.cos(2 * math.pi * num_cycles * progress))

    return _schedule(optimizer, num_training_steps, num_warmup_steps, warmup_ratio, start_at_zero, cosine)


def linear_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    num_warmup_steps: _Steps = None,
    start_at_zero: bool = False,
    warmup_ratio: _Ratio = None,
) -> LambdaLR:
    """After the rise, a straight line towards zero."""
    return _schedule(optimizer, num_training_steps, num_warmup_steps, warmup_ratio, start_at_zero, lambda x: 1 - x)


def constant_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    num_warmup_steps: _Steps = None,
    start_at_zero: bool = False,
    warmup_ratio: _Ratio = None,
) -> LambdaLR:
    """After the rise, the full rate."""
    return _schedule(optimizer, num_training_steps, num_warmup_steps, warmup_ratio, start_at_zero, lambda _: 1)


def _schedule(
    optimizer: Optimizer,
    total: int,
    steps: int | None,
    ratio: float | None,
    start_at_zero: bool,
    decay: Callable[[float], float],
) -> LambdaLR:
    by_share = round(WARMUP_SHARE * total) if ratio is None else math.ceil(ratio * total)
    warmup = by_share if steps is None else steps

    def multiplier(done: int) -> float:
        if done < warmup:
            return done / warmup if start_at_zero else (done + 1) / (warmup + 1)
        return decay((done - warmup) / max(1, total - warmup))

    schedule = WarmupSchedule(optimizer, multiplier)
    schedule.warmup_steps = warmup
    return schedule
