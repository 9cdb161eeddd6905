"""The residual sum, RMSNorm and the cast."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import inverse_rms, load, norm_gradient, not_zero, row_numbers


@triton.jit(do_not_specialize=["count"])
def forward(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    units: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    value = load(x + at, mask)
    if update is not None:
        value += load(update + at, mask)
        tl.store(total + at, value, mask)
    scale = inverse_rms(value, eps, WIDTH)
    tl.store(scales + rows, scale, rows < count)
    if units is not None:
        tl.store(units + at, value * scale, mask)
    tl.store(output + at, value * scale * not_zero(load(weight + columns, columns < WIDTH) + OFFSET), mask)


@triton.jit(do_not_specialize=["count"])
def backward(
    grad_output: tl.tensor,
    grad_total: tl.tensor,
    kept: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    grad_update: tl.tensor,
    weight_parts: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    KEPT_OUTPUT: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    gain = not_zero(load(weight + columns, columns < WIDTH) + OFFSET)
    grad_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        rows = row_numbers(tl.program_id(0) * TILES + tile, ROWS)
        at, mask = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        grad, unit = load(grad_output + at, mask), load(kept + at, mask)
        if KEPT_OUTPUT:
            unit /= gain
        grad_gain += grad * unit
        grad = norm_gradient(grad * gain, unit, load(scales + rows, rows < count), WIDTH)
        if grad_total is not None:
            grad += load(grad_total + at, mask)
        tl.store(grad_x + at, grad, mask)
        if grad_update is not None:
            tl.store(grad_update + at, grad, mask)
    if weight_parts is not None:
        own = weight_parts + tl.program_id(0).to(tl.int64) * WIDTH
        tl.store(own + columns, tl.sum(grad_gain, 0, keep_dims=True), columns < WIDTH)
