"""The softmax of one tile of the head's logits. A program takes a row. `tunekit.ops.head` explains the sums."""

import triton
import triton.language as tl

from tunekit.ops.triton_kernels.common import load


@triton.jit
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
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = row * width + columns, columns < width
    counts = mask & (columns != tl.load(target_columns + row).to(tl.int32))
    logit, earlier = load(logits + at, mask) * coldness, tl.load(peaks + row)
    peak = tl.maximum(earlier, tl.max(tl.where(counts, logit, earlier)))
    odds, shrink = tl.exp(tl.where(counts, logit - peak, -float("inf"))), tl.exp(earlier - peak)
    total = tl.load(totals + row) * shrink + tl.sum(odds)
    if moments is not None:
        moment = tl.load(moments + row) * shrink + tl.sum(odds * (logit - tl.load(owns + row)))
    tl.debug_barrier()  # every thread has read the sums before one writes them
    tl.store(output + at, odds, mask)
    tl.store(peaks + row, peak)
    tl.store(totals + row, total)
    tl.store(shrinks + row, shrink)
    if moments is not None:
        tl.store(moments + row, moment)


@triton.jit
def gradient(
    logits: tl.tensor,
    output: tl.tensor,
    target_columns: tl.tensor,
    log_totals: tl.tensor,
    plain: tl.tensor,
    tilted: tl.tensor,
    at_target: tl.tensor,
    coldness: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = row * width + columns, columns < width
    log_p = tl.where(mask, load(logits + at, mask) * coldness - tl.load(log_totals + row), 0.0)
    grad = tl.exp(log_p)
    grad *= tl.load(plain + row) if tilted is None else tl.load(plain + row) + tl.load(tilted + row) * log_p
    is_target = columns == tl.load(target_columns + row).to(tl.int32)
    tl.store(output + at, tl.where(is_target, tl.load(at_target + row), grad), mask)
