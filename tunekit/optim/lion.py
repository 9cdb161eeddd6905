"""Lion with decoupled weight decay (Chen et al., 2023), which keeps one value for each weight."""

from collections.abc import Callable
from typing import Annotated, Any

import torch
from annotated_types import Ge, Gt, Lt
from torch.optim import Optimizer

_Beta = Annotated[float, Ge(0), Lt(1)]


class LionW(Optimizer):
    def __init__(
        self,
        params: Any,
        lr: Annotated[float, Gt(0)] = 1e-4,
        betas: tuple[_Beta, _Beta] = (0.9, 0.99),
        weight_decay: Annotated[float, Ge(0)] = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            (first, second), lr = group["betas"], group["lr"]
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state["exp_avg"] = torch.zeros_like(weight)
                direction = state["exp_avg"].lerp(weight.grad, 1 - first).sign_()
                weight.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["exp_avg"].lerp_(weight.grad, 1 - second)
        return loss
