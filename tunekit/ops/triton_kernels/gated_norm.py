"""Each head's RMSNorm, times the SiLU of a gate. A row is one head of one token."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import inverse_rms, load, norm_gradient, row_numbers, silu_slope


@triton.jit(do_not_specialize=["count"])
def forward(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    value, gate, gain = load(x + at, mask), load(gates + at, mask), load(weight + columns, columns < WIDTH)
    tl.store(output + at, value * inverse_rms(value, eps, WIDTH) * gain * gate * tl.sigmoid(gate), mask)


@triton.jit(do_not_specialize=["count"])
def backward(
    grad_output: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    grad_gates: tl.tensor,
    weight_parts: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    gain, grad_gain = load(weight + columns, columns < WIDTH), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        rows = row_numbers(tl.program_id(0) * TILES + tile, ROWS)
        at, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        grad, value, gate = load(grad_output + at, mask), load(x + at, mask), load(gates + at, mask)
        scale, sigmoid = inverse_rms(value, eps, WIDTH), tl.sigmoid(gate)
        unit = value * scale
        tl.store(grad_gates + at, grad * unit * gain * silu_slope(gate, sigmoid), mask)
        grad *= gate * sigmoid
        grad_gain += grad * unit
        tl.store(grad_x + at, norm_gradient(grad * gain, unit, scale, WIDTH), mask)
    if weight_parts is not None:
        own = weight_parts + tl.program_id(0).to(tl.int64) * WIDTH
        tl.store(own + columns, tl.sum(grad_gain, 0, keep_dims=True), columns < WIDTH)
