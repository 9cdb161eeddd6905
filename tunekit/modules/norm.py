"""RMSNorm and LayerNorm, computed in fp32 unless asked otherwise."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.modules.saving import remakeable


class RMSNorm(nn.Module):
    """Scales by `offset + weight`."""

    def __init__(self, size: int, eps: float, offset: float = 0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler fuses the plain form and chooses what to save
            return F.rms_norm(x.float(), self.weight.shape, self.weight.float() + self.offset, self.eps).to(dtype)
        scale = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32).square_()
        scale = scale.div_(x.shape[-1]).add_(self.eps).rsqrt_()
        output = _Normalise.apply(x, scale, self.weight, self.offset, dtype)
        return remakeable(output, partial(_normalise, offset=self.offset, dtype=dtype), x, scale, self.weight)


class LayerNorm(nn.Module):
    def __init__(self, size: int, eps: float, *, low_precision: bool) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(size))
        self.eps, self.low_precision = eps, low_precision

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        inner = dtype if self.low_precision else torch.float32
        return F.layer_norm(x.to(inner), self.weight.shape, self.weight.to(inner), self.bias.to(inner), self.eps).to(
            dtype
        )


def _gain(weight: Tensor, offset: float) -> Tensor:
    return weight.float() + offset if offset else weight.float()


def _normalise(x: Tensor, scale: Tensor, weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    return (x * scale).mul_(_gain(weight, offset)).to(dtype)


class _Normalise(torch.autograd.Function):
    """`scale` is the inverse RMS of x, and the gradient of x accounts for that."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, scale, weight)
        ctx.offset = offset
        return _normalise(x, scale, weight, offset, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None, None]:
        x, scale, weight = ctx.saved_tensors
        grad_weight = (grad * x * scale).flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        weighted = grad * _gain(weight, ctx.offset)
        along_x = (weighted * x).mean(-1, keepdim=True).mul_(scale.square())
        return weighted.addcmul_(x, along_x, value=-1).mul_(scale), None, grad_weight, None, None
