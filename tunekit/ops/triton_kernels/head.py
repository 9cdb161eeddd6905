"""The softmax of one tile of the head's logits. `tunekit.ops.head` says what the sums and the slopes are."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import load, row_numbers, row_sum


@triton.jit(do_not_specialize=["count"])
def add_tile(
    logits: tl.tensor,
    output: tl.tensor,
    target_columns: tl.tensor,
    owns: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    moments: tl.tensor,
    shrinks: tl.tensor,
    coldness: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, present = rows * width + columns, rows < count
    mask = present & (columns < width)
    counts = mask & (columns != tl.load(target_columns + rows, present).to(tl.int32))
    logit, earlier = load(logits + at, mask) * coldness, load(peaks + rows, present)
    peak = tl.maximum(earlier, tl.max(tl.where(counts, logit, earlier), 1, keep_dims=True))
    odds, shrink = tl.exp(tl.where(counts, logit - peak, -float("inf"))), tl.exp(earlier - peak)
    total = load(totals + rows, present) * shrink + row_sum(odds)
    if moments is not None:
        moment = load(moments + rows, present) * shrink + row_sum(odds * (logit - load(owns + rows, present)))
    tl.debug_barrier()  # every thread has read the sums before one writes them
    tl.store(output + at, odds, mask)
    tl.store(peaks + rows, peak, present)
    tl.store(totals + rows, total, present)
    tl.store(shrinks + rows, shrink, present)
    if moments is not None:
        tl.store(moments + rows, moment, present)


@triton.jit(do_not_specialize=["count"])
def gradient(
    logits: tl.tensor,
    output: tl.tensor,
    target_columns: tl.tensor,
    log_totals: tl.tensor,
    plain: tl.tensor,
    tilted: tl.tensor,
    at_target: tl.tensor,
    coldness: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = row_numbers(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    at, present = rows * width + columns, rows < count
    mask = present & (columns < width)
    log_p = tl.where(mask, load(logits + at, mask) * coldness - load(log_totals + rows, present), 0.0)
    factor = load(plain + rows, present)
    if tilted is not None:
        factor += load(tilted + rows, present) * log_p
    is_target = columns == tl.load(target_columns + rows, present).to(tl.int32)
    tl.store(output + at, tl.where(is_target, load(at_target + rows, present), tl.exp(log_p) * factor), mask)
