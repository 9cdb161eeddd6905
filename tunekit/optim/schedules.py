"""Schedules that know the length of the run."""

import math
from typing import Annotated

from annotated_types import Ge
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

WARMUP_SHARE = 0.05


class WarmupSchedule(LambdaLR):
    warmup_steps = 0  # for the pre-flight report


def cosine_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    num_warmup_steps: Annotated[int, Ge(0)] | None = None,
    num_cycles: Annotated[float, Ge(0)] = 0.5,
    start_at_zero: bool = False,
) -> LambdaLR:
    """A linear rise, then a cosine towards zero. With no `num_warmup_steps`, the rise takes 5% of the run.

    The first update has a rate above zero, unless `start_at_zero` asks for the ramp of torchtune and transformers.
    """
    warmup = round(WARMUP_SHARE * num_training_steps) if num_warmup_steps is None else num_warmup_steps

    def multiplier(done: int) -> float:
        if done < warmup:
            return done / warmup if start_at_zero else (done + 1) / (warmup + 1)
        progress = (done - warmup) / max(1, num_training_steps - warmup)
        return 0.5 * (1 + math.cos(2 * math.pi * num_cycles * progress))

    schedule = WarmupSchedule(optimizer, multiplier)
    schedule.warmup_steps = warmup
    return schedule
