"""Loss scaling, which keeps small gradients within the range of fp16."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_CALM_STEPS = 500  # without an overflow, before the scale doubles


@dataclass
class LossScale:
    """Unlike torch's GradScaler, it has a step that overflows run again, so no rows are lost."""

    value: float = 2.0**16
    calm_steps: int = 0

    def accept(self, loss: Tensor, norm: Tensor, parameters: Iterable[nn.Parameter]) -> bool:
        """Unscale the gradients; or, if a lower scale may cure them, lower it and return False."""
        gradients = [each.grad for each in parameters if each.grad is not None]
        if not norm.isfinite() and self.value > 1 and loss.isfinite():
            self.value, self.calm_steps = self.value / 2, 0
            return False
        torch._foreach_div_(gradients, self.value)
        self.calm_steps += 1
        if self.calm_steps == _CALM_STEPS:
            self.value, self.calm_steps = self.value * 2, 0
        return True
