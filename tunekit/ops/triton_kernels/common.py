"""What the kernels share."""

import triton
import triton.language as tl

# Stands in for a zero that the backward pass divides by. bf16 holds it, and it is lost in any sum.
TINY = tl.constexpr(2.0**-40)


@triton.jit
def row_numbers(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[ROWS, 1]."""
    return (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(row_sum(x * x) / WIDTH + eps)


@triton.jit
def norm_gradient(grad_unit: tl.tensor, unit: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Of x, where `unit = x * scale` and `scale` is the inverse RMS of x."""
    return (grad_unit - unit * (row_sum(grad_unit * unit) / WIDTH)) * scale


@triton.jit
def not_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < TINY, TINY, x)


@triton.jit
def silu_slope(x: tl.tensor, sigmoid: tl.tensor) -> tl.tensor:
    return sigmoid * (1 + x * (1 - sigmoid))
