"""The bias, the norm of each head and RoPE. A program takes a few tokens through all their heads.

A row of `qkv` holds the query heads, each followed by its gate if there are gates, then the keys, then the values.
"""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import inverse_rms, load, norm_gradient, row_numbers


@triton.jit
def _rotation(
    cosines: tl.tensor, sines: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A rotated head is `x * cos + x[partners] * sin`. Columns past the two halves are their own partners."""
    turns, first = columns < 2 * HALF, columns < HALF
    at = rows * HALF + columns % HALF
    cos, sin = tl.where(turns, load(cosines + at, mask & turns), 1.0), load(sines + at, mask & turns)
    return cos, tl.where(first, -sin, sin), columns + tl.where(turns, tl.where(first, HALF, -HALF), 0)


@triton.jit
def _head(row: tl.tensor, bias: tl.tensor, at: tl.tensor, mask: tl.tensor, inside: tl.tensor) -> tl.tensor:
    value = load(row + at, mask)
    if bias is not None:
        value += load(bias + at, inside)
    return value


@triton.jit
def _rotated(
    row: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    start: tl.tensor,
    tile: tl.tuple,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    columns, mask, cos, sin, partners = tile
    inside = columns < SIZE
    own, other = _head(row, bias, start + columns, mask, inside), _head(row, bias, start + partners, mask, inside)
    if weight is not None:
        scale = inverse_rms(own, eps, SIZE)
        own *= scale * (load(weight + columns, inside) + OFFSET)
        other *= scale * (load(weight + partners, inside) + OFFSET)
    return own * cos + other * sin


@triton.jit(do_not_specialize=["count"])
def forward(
    qkv: tl.tensor,
    bias: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    gate: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    step: tl.constexpr = SIZE if gate is None else 2 * SIZE
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    inside = columns < SIZE
    mask, row = (rows < count) & inside, qkv + rows * (QUERIES * step + 2 * KEYS * SIZE)
    cos, sin, partners = _rotation(cosines, sines, rows, columns, mask, HALF)
    tile = columns, mask, cos, sin, partners
    for head in range(QUERIES):
        at = (rows * QUERIES + head) * SIZE + columns
        tl.store(q + at, _rotated(row, bias, q_weight, head * step, tile, eps, SIZE, OFFSET), mask)
        if gate is not None:
            tl.store(gate + at, _head(row, bias, head * step + SIZE + columns, mask, inside), mask)
    for head in range(KEYS):
        at, start = (rows * KEYS + head) * SIZE + columns, QUERIES * step + head * SIZE
        tl.store(k + at, _rotated(row, bias, k_weight, start, tile, eps, SIZE, OFFSET), mask)
        tl.store(v + at, _head(row, bias, start + KEYS * SIZE + columns, mask, inside), mask)


@triton.jit
def _rotated_back(
    grad_head: tl.tensor,
    qkv: tl.tensor,
    first: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    start: tl.tensor,
    tile: tl.tuple,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of one head of `qkv`, and each token's part in that of the norm's weight."""
    columns, mask, cos, sin, partners = tile
    grad = load(grad_head + columns, mask) * cos - load(grad_head + partners, mask) * sin
    grad_gain = tl.zeros_like(grad)
    if weight is not None:
        value = _head(qkv + first, bias, start + columns, mask, columns < SIZE)
        scale = inverse_rms(value, eps, SIZE)
        grad_gain = grad * value * scale
        grad = norm_gradient(grad * (load(weight + columns, columns < SIZE) + OFFSET), value * scale, scale, SIZE)
    return grad, grad_gain


@triton.jit(do_not_specialize=["count"])
def backward(
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    grad_gate: tl.tensor,
    qkv: tl.tensor,
    bias: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    grad_qkv: tl.tensor,
    weight_parts: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    step: tl.constexpr = SIZE if grad_gate is None else 2 * SIZE
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    mask, first = (rows < count) & (columns < SIZE), rows * (QUERIES * step + 2 * KEYS * SIZE)
    cos, sin, partners = _rotation(cosines, sines, rows, columns, mask, HALF)
    tile, result = (columns, mask, cos, sin, partners), grad_qkv + first + columns
    q_gain, k_gain = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for head in range(QUERIES):
        at, start = (rows * QUERIES + head) * SIZE, head * step
        grad, gain = _rotated_back(grad_q + at, qkv, first, bias, q_weight, start, tile, eps, SIZE, OFFSET)
        q_gain += gain
        tl.store(result + start, grad, mask)
        if grad_gate is not None:
            tl.store(result + start + SIZE, tl.load(grad_gate + at + columns, mask), mask)
    for head in range(KEYS):
        at, start = (rows * KEYS + head) * SIZE, QUERIES * step + head * SIZE
        grad, gain = _rotated_back(grad_k + at, qkv, first, bias, k_weight, start, tile, eps, SIZE, OFFSET)
        k_gain += gain
        tl.store(result + start, grad, mask)
        tl.store(result + start + KEYS * SIZE, tl.load(grad_v + at + columns, mask), mask)
    if weight_parts is not None:
        own = weight_parts + tl.program_id(0).to(tl.int64) * (2 * SIZE) + columns
        tl.store(own, tl.sum(q_gain, 0, keep_dims=True), columns < SIZE)
        tl.store(own + SIZE, tl.sum(k_gain, 0, keep_dims=True), columns < SIZE)
