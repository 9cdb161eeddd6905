"""Schedules that know the length of the run.

Each begins with a linear rise over `num_warmup_steps`, or else over `warmup_ratio` of the run, rounded up, or else
over 5% of it. The first update has a rate above zero, unless `start_at_zero` asks for the ramp of torchtune and
transformers.
"""

import math
from collections.abc import Callable
from typing import Annotated

from annotated_types import Ge, Gt, Le
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARMUP_SHARE = 0.05
_Steps = Annotated[int, Ge(0)] | None
_Ratio = Annotated[float, Ge(0), Le(1)] | None


class WarmupSchedule(LambdaLR):
    def __init__(self, optimizer: Optimizer, multiplier: Callable[[int], float], warmup_steps: int) -> None:
        super().__init__(optimizer, multiplier)
        self.warmup_steps = warmup_steps  # for the pre-flight report


def cosine_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    *,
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
    *,
    num_warmup_steps: _Steps = None,
    start_at_zero: bool = False,
    warmup_ratio: _Ratio = None,
) -> LambdaLR:
    """After the rise, a straight line towards zero."""
    return _schedule(optimizer, num_training_steps, num_warmup_steps, warmup_ratio, start_at_zero, lambda x: 1 - x)


def constant_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    *,
    num_warmup_steps: _Steps = None,
    start_at_zero: bool = False,
    warmup_ratio: _Ratio = None,
) -> LambdaLR:
    """After the rise, the full rate."""
    return _schedule(optimizer, num_training_steps, num_warmup_steps, warmup_ratio, start_at_zero, lambda _: 1)


def olmo_cosine(
    optimizer: Optimizer,
    num_training_steps: int,
    *,
    num_warmup_steps: _Steps = None,
    alpha_f: Annotated[float, Ge(0), Le(1)] = 0.1,
    t_max: Annotated[int, Gt(0)] | None = None,
) -> LambdaLR:
    """Rises from `alpha_f` of the rate, and falls back to it on a cosine by step `t_max`, by default the last.

    After `t_max` it falls in a straight line, to `alpha_f` squared at the end.
    """
    warmup = round(WARMUP_SHARE * num_training_steps) if num_warmup_steps is None else num_warmup_steps
    end = t_max or num_training_steps

    def multiplier(done: int) -> float:
        if done < warmup:
            return alpha_f + (1 - alpha_f) * done / warmup
        if done >= end:
            return alpha_f * (1 - (1 - alpha_f) * min(1, (done - end) / max(1, num_training_steps - end)))
        return alpha_f + (1 - alpha_f) * (1 + math.cos(math.pi * (done - warmup) / (end - warmup))) / 2

    return WarmupSchedule(optimizer, multiplier, warmup)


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

    return WarmupSchedule(optimizer, multiplier, warmup)
