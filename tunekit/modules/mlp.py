"""The gated feed-forward block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.modules.linear import Linear
from tunekit.modules.saving import remakeable


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias)
        self.up_proj = Linear(width, inner, bias)
        self.down_proj = Linear(inner, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
        return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return F.silu(gate) * up
    return remakeable(_SwiGLU.apply(gate, up), _swiglu, gate, up)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """Saves only its two inputs; autograd would keep silu(gate) too."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, gate).mul_(up), _swiglu(gate, grad)
