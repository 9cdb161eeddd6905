"""The causal convolution and its SiLU. A program takes a tile of one sequence's rows and channels."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import load, row_numbers, silu_slope


@triton.jit
def _place(length: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, its rows and the channels, in a tensor whose sequences have `length` rows."""
    tiles = tl.cdiv(length, ROWS)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (tl.program_id(0) // tiles).to(tl.int64), row_numbers(tl.program_id(0) % tiles, ROWS), channels


@triton.jit
def _convolved(
    x: tl.tensor, taps: tl.tensor, channels: tl.tensor, mask: tl.tensor, WINDOW: tl.constexpr, CHANNELS: tl.constexpr
) -> tl.tensor:
    """`x` points at the first row of each token's window."""
    total = tl.zeros(mask.shape, tl.float32)
    for lag in tl.static_range(WINDOW):
        total += load(x + lag * CHANNELS, mask) * load(taps + lag * CHANNELS + channels, channels < CHANNELS)
    return total


@triton.jit(do_not_specialize=["tokens"])
def forward(
    x: tl.tensor,
    taps: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, rows, channels = _place(tokens, ROWS, BLOCK)
    mask = (rows < tokens) & (channels < CHANNELS)
    window = x + (sequence * (tokens + WINDOW - 1) + rows) * CHANNELS + channels
    total = _convolved(window, taps, channels, mask, WINDOW, CHANNELS)
    tl.store(output + (sequence * tokens + rows) * CHANNELS + channels, total * tl.sigmoid(total), mask)


@triton.jit(do_not_specialize=["tokens"])
def back_through_silu(
    grad_output: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    grad_total: tl.tensor,
    tap_parts: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, rows, channels = _place(tokens, ROWS, BLOCK)
    at, mask = (sequence * tokens + rows) * CHANNELS + channels, (rows < tokens) & (channels < CHANNELS)
    window = x + (sequence * (tokens + WINDOW - 1) + rows) * CHANNELS + channels
    total = _convolved(window, taps, channels, mask, WINDOW, CHANNELS)
    grad = load(grad_output + at, mask) * silu_slope(total, tl.sigmoid(total))
    tl.store(grad_total + at, grad, mask)
    if tap_parts is not None:
        own = tap_parts + tl.program_id(0).to(tl.int64) * (WINDOW * CHANNELS) + channels
        for lag in tl.static_range(WINDOW):
            part = tl.sum(grad * load(window + lag * CHANNELS, mask), 0, keep_dims=True)
            tl.store(own + lag * CHANNELS, part, channels < CHANNELS)


@triton.jit(do_not_specialize=["tokens"])
def back_through_taps(
    grad_x: tl.tensor,
    grad_total: tl.tensor,
    taps: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    length = tokens + WINDOW - 1
    sequence, rows, channels = _place(length, ROWS, BLOCK)
    inside, grad = channels < CHANNELS, tl.zeros((ROWS, BLOCK), tl.float32)
    for lag in tl.static_range(WINDOW):
        token = rows - lag  # that read this row through this tap
        upstream = grad_total + (sequence * tokens + token) * CHANNELS + channels
        grad += load(upstream, (token >= 0) & (token < tokens) & inside) * load(
            taps + lag * CHANNELS + channels, inside
        )
    tl.store(grad_x + (sequence * length + rows) * CHANNELS + channels, grad, (rows < length) & inside)
