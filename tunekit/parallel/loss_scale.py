"""Loss scaling, which keeps small gradients within the range of fp16."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

_CALM_STEPS = 500  # without an overflow, before the scale doubles


@dataclass
class LossScale:
    """Unlike torch's GradScaler, it has a step that overflows run again, so no rows are lost."""

    value: float = 2.0**16
    calm_steps: int = 0

    def unscale(self, parameters: Iterable[nn.Parameter]) -> None:
        if gradients := [each.grad for each in parameters if each.grad is not None]:
            torch._foreach_div_(gradients, self.value)

    def accept(self, loss: float, norm: float) -> bool:
        """False if the gradients overflowed and a lower scale, which it then has, may cure that."""
        if not math.isfinite(norm) and self.value > 1 and math.isfinite(loss):
            self.value, self.calm_steps = self.value / 2, 0
            return False
        self.calm_steps += 1
        if self.calm_steps == _CALM_STEPS:
            self.value, self.calm_steps = self.value * 2, 0
        return True
