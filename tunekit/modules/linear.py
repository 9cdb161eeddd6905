"""A linear layer whose frozen weight may be stored narrower than it computes."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    """Computes in the dtype of its input, which is [tokens, features]."""

    def forward(self, input: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        if self.weight.dtype == input.dtype or self.weight.requires_grad:
            return F.linear(input, self.weight.to(input.dtype), bias)
        output: Tensor = _FrozenProduct.apply(input, self.weight)
        return output if bias is None else output + bias

    def reset_parameters(self) -> None:
        """Weights come from a checkpoint."""


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the dtype of x."""
    if _whole(x, weight):
        return x @ weight.to(x.dtype).T
    output = x.new_empty(len(x), len(weight))
    for rows, block in blocks(weight, x.dtype):
        torch.mm(x, block.T, out=output[:, rows])
    return output


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad @ weight` in the dtype of grad."""
    if _whole(grad, weight):
        return grad @ weight.to(grad.dtype)
    output = grad.new_zeros(len(grad), weight.shape[1])
    for rows, block in blocks(weight, grad.dtype):
        output.addmm_(grad[:, rows], block)
    return output


def _cast_elements(weight: Tensor) -> int:
    """Converted at a time, so that a wide copy of the largest weights never exists. A CPU's fit its cache."""
    return 1 << 20 if weight.is_cpu else 1 << 26


def _whole(x: Tensor, weight: Tensor) -> bool:
    return weight.dtype == x.dtype or weight.numel() <= _cast_elements(weight) or torch.compiler.is_compiling()


def blocks(weight: Tensor, dtype: torch.dtype, step: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """The weight in `dtype`, `step` rows at a time."""
    step = step or max(256, _cast_elements(weight) // weight.shape[1] // 64 * 64)
    for start in range(0, len(weight), step):
        yield slice(start, start + step), weight[start : start + step].to(dtype)


class _FrozenProduct(torch.autograd.Function):
    """Converts the weight again in the backward pass; autograd would keep the wide copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return input_gradient(grad, ctx.saved_tensors[0]), None
