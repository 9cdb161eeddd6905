"""SwiGLU. A program takes one block of one row."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import load, not_zero, silu_slope


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def forward(gate_up: tl.tensor, output: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = _place(WIDTH, BLOCK)
    at, mask = row * (2 * WIDTH) + columns, columns < WIDTH
    gate, up = not_zero(load(gate_up + at, mask)), load(gate_up + at + WIDTH, mask)
    tl.store(output + row * stride + columns, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def backward(
    grad_output: tl.tensor,
    gate_up: tl.tensor,
    result: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HOLDS_OUTPUT: tl.constexpr,
) -> None:
    row, columns = _place(WIDTH, BLOCK)
    at, mask = row * (2 * WIDTH) + columns, columns < WIDTH
    grad = load(grad_output + row * WIDTH + columns, mask)
    gate, second = not_zero(load(gate_up + at, mask)), load(gate_up + at + WIDTH, mask)
    sigmoid = tl.sigmoid(gate)
    # The output is up x silu(gate), and silu's slope over its value is 1 / gate + 1 - sigmoid.
    slope = 1 / gate + (1 - sigmoid) if HOLDS_OUTPUT else silu_slope(gate, sigmoid)
    tl.store(result + at, grad * (second * slope), mask)
    tl.store(result + at + WIDTH, grad * gate * sigmoid, mask)
