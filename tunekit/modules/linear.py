"""A linear layer whose weight may be stored in another format than it computes in: fp32, 16 bits or NF4."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.modules.nf4 import dequantise, is_nf4


class Linear(nn.Linear):
    """Computes in the dtype of its input, which is [tokens, features]."""

    quantised = False  # the weight becomes NF4 as it loads

    def forward(self, input: Tensor) -> Tensor:
        plain = self.weight.dtype == input.dtype and not self.weight.requires_grad
        output: Tensor = F.linear(input, self.weight) if plain else Product.apply(input, self.weight)
        # Apart from the product, as in an adapted or a trained layer, so that those round as their reference does.
        return output if self.bias is None else output + self.bias.to(input.dtype)

    def reset_parameters(self) -> None:
        """Weights come from a checkpoint."""

    @torch.no_grad()
    def dense_weight(self, dtype: torch.dtype, *, merged: bool = True) -> Tensor:
        """A new weight on the CPU, rounded once. With `merged`, it holds an adapter's update too."""
        dense = torch.empty(self.out_features, self.in_features, dtype=dtype, device="cpu")
        for rows, block in blocks(self.weight, torch.float32, self.in_features):
            dense[rows] = self._merge(rows, block) if merged else block
        return dense

    def _merge(self, rows: slice, block: Tensor) -> Tensor:
        return block


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in the dtype of x."""
    width = x.shape[1]
    if _whole(x, weight, width):
        return x @ _widened(weight, x.dtype, width).T
    output = x.new_empty(len(x), len(weight))
    for rows, block in blocks(weight, x.dtype, width):
        torch.mm(x, block.T, out=output[:, rows])
    return output


def input_gradient(grad: Tensor, weight: Tensor, width: int) -> Tensor:
    """`grad @ weight` in the dtype of grad."""
    if _whole(grad, weight, width):
        return grad @ _widened(weight, grad.dtype, width)
    output = grad.new_zeros(len(grad), width)
    for rows, block in blocks(weight, grad.dtype, width):
        output.addmm_(grad[:, rows], block)
    return output


def blocks(weight: Tensor, dtype: torch.dtype, width: int, step: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """The weight in `dtype`, `step` rows at a time."""
    step = step or max(256, _cast_elements(weight) // width // 64 * 64)
    for start in range(0, len(weight), step):
        yield slice(start, start + step), _widened(weight[start : start + step], dtype, width)


def _widened(rows: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    return (dequantise(rows, width) if is_nf4(rows) else rows).to(dtype)


def _cast_elements(weight: Tensor) -> int:
    """Converted at a time, so that a wide copy of the largest weights never exists. A CPU's fit its cache."""
    return 1 << 20 if weight.is_cpu else 1 << 26


def _whole(x: Tensor, weight: Tensor, width: int) -> bool:
    if weight.dtype == x.dtype or torch.compiler.is_compiling():
        return True
    # Partial sums of the input's gradient would each be rounded to 16 bits.
    if x.dtype != torch.float32 and (is_nf4(weight) or weight.dtype == torch.float32):
        return True
    return len(weight) * width <= _cast_elements(weight)


class Product(torch.autograd.Function):
    """Converts the weight again in the backward pass; autograd would keep the converted copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[1] else None)
        ctx.width = x.shape[1]
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        weight, x = ctx.saved_tensors
        return input_gradient(grad, weight, ctx.width), None if x is None else grad.T @ x
