"""Linear layers that read one input, as one large product for all and two thin ones for their adapters."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.formats import Weight, WeightFormat

_THIN = 64  # columns


class LowRank(NamedTuple):
    """Adds a multiple of `B A x` to the output of one of the layers. With dropout, `dropped` takes the place of x."""

    layer: int
    a: Tensor
    b: Tensor
    dropped: Tensor | None = None


class Stacked(NamedTuple):
    """Several adapters as one, in the dtype of the products."""

    a: Tensor  # [all ranks, inputs]
    b: Tensor  # [all outputs, all ranks], zero but for a block for each adapter
    scale: float


def product(
    x: Tensor,
    weights: Sequence[Weight],
    backend: Backend,
    updates: Sequence[LowRank] = (),
    stacked: Stacked | None = None,
) -> Tensor:
    """The layers' outputs side by side, in the dtype of x. The `updates` must come `stacked` too."""
    tensors = [each for update in updates for each in (update.a, update.b, update.dropped)]
    layout = _Layout([each.format for each in weights], _spans(weights), updates, stacked, backend)
    output: Tensor = _Product.apply(layout, x, *(each.stored for each in weights), *tensors)
    return output


@torch.no_grad()
def stack(updates: Sequence[LowRank], weights: Sequence[Weight], scale: float, dtype: torch.dtype) -> Stacked:
    outputs, ranks, first = _spans(weights), _slices([len(each.a) for each in updates]), updates[0].a
    if len(weights) == 1:
        return Stacked(first.to(dtype, copy=True), updates[0].b.to(dtype, copy=True), scale)
    a = first.new_empty(ranks[-1].stop, first.shape[1], dtype=dtype)
    b = a.new_zeros(outputs[-1].stop, len(a))
    for update, own in zip(updates, ranks, strict=True):
        a[own], b[outputs[update.layer], own] = update.a, update.b
    return Stacked(a, b, scale)


def wide_product(a: Tensor, b: Tensor, backend: Backend) -> Tensor:
    """`a @ b` in fp32. The wide form gets that straight from the sums, which saves a rounding and a pass."""
    if backend.kernels.product == "wide" and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    return ((b.T @ a.T).T if b.shape[1] <= _THIN else a @ b).float()  # a CPU is faster with the thin side first


def add_product(total: Tensor, a: Tensor, b: Tensor, backend: Backend, *, onto_zero: bool = False) -> None:
    """`total += a @ b`, without a second tensor of that size. With `onto_zero`, what `total` holds is ignored."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=int(not onto_zero))
    elif backend.kernels.product == "wide":
        torch.addmm(total, a, b, beta=int(not onto_zero), out_dtype=total.dtype, out=total)
    else:
        step = _rows_at_once(backend.device, total.shape[1])
        for part, rows in zip(total.split(step), a.split(step), strict=True):
            (part.copy_ if onto_zero else part.add_)(rows @ b)


def blocks(
    weight: Weight, dtype: torch.dtype, width: int, backend: Backend | None = None, step: int | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """The dense weight, `step` rows at a time."""
    count = len(weight.stored)
    step = step or _rows_at_once(backend.device if backend else weight.stored.device, width)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, weight.rows(rows).dense(dtype, width, backend)


def side_by_side(tensors: Sequence[Tensor]) -> Tensor | None:
    """One view of all, if each is the run of rows that follows the one before it in memory."""
    first = tensors[0]
    for one, other in pairwise(tensors):
        follows = other.storage_offset() == one.storage_offset() + one.numel() and other.is_contiguous()
        if not (follows and other.untyped_storage() is one.untyped_storage() and one.is_contiguous()):
            return None
    return first.as_strided((sum(map(len, tensors)), first.shape[1]), first.stride())


def _converted_at_once(device: torch.device) -> int:
    """So that a wide copy of the largest weights never exists. A CPU's values fit its cache."""
    return 1 << 20 if device.type == "cpu" else 1 << 26


def _rows_at_once(device: torch.device, width: int) -> int:
    return max(256, _converted_at_once(device) // width // 64 * 64)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*each) for each in pairwise(accumulate(sizes, initial=0))]


def _spans(weights: Sequence[Weight]) -> list[slice]:
    return _slices([len(each.stored) for each in weights])


def _dense_parts(
    weights: Sequence[Weight], dtype: torch.dtype, width: int, backend: Backend
) -> Iterator[tuple[slice, Tensor]]:
    """The rows of all the weights. They come whole unless that would take a large fp32 copy."""
    if len(weights) > 1 and (joined := side_by_side([each.stored for each in weights])) is not None:
        weights = [Weight(joined, weights[0].format)]
    spans = _spans(weights)
    if dtype == torch.float32 and spans[-1].stop * width > _converted_at_once(backend.device):
        # Only in fp32, since each part's share of the input's gradient is rounded.
        for weight, span in zip(weights, spans, strict=True):
            step = len(weight.stored) if weight.stored.dtype == dtype else None
            for rows, block in blocks(weight, dtype, width, backend, step):
                yield slice(span.start + rows.start, span.start + rows.stop), block
    elif len(weights) == 1:
        yield spans[0], weights[0].dense(dtype, width, backend)
    else:
        whole = weights[0].stored.new_empty(spans[-1].stop, width, dtype=dtype)
        for weight, span in zip(weights, spans, strict=True):
            weight.format.decode(weight.stored, whole[span], backend)
        yield slice(0, len(whole)), whole


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), b.shape[1]).addmm_(a, b, beta=0, alpha=scale)


class _Layout(NamedTuple):
    formats: list[WeightFormat]
    outputs: list[slice]
    updates: Sequence[LowRank]
    stacked: Stacked | None
    backend: Backend


class _Product(torch.autograd.Function):
    """Saves only the input and the rank-wide product, and converts the weights again in the backward pass.

    The adapters write the result first, and the large product adds to it. That takes one pass over it fewer, and an
    update too small for 16 bits still counts in the one rounding of the sum.
    """

    @staticmethod
    def forward(ctx: Any, layout: _Layout, x: Tensor, *tensors: Tensor) -> Tensor:
        formats, outputs, updates, stacked, backend = layout
        stored, dropped = tensors[: len(formats)], [each.dropped for each in updates if each.dropped is not None]
        ctx.ranks, ctx.width = _slices([len(each.a) for each in updates]), x.shape[1]
        ctx.layout, ctx.adapted = layout._replace(updates=()), [each.layer for each in updates]
        if stacked is None:
            narrow, output = None, x.new_empty(len(x), outputs[-1].stop)
        else:
            sources = zip(dropped, ctx.ranks, strict=True) if dropped else [(x, slice(None))]
            thin = [_scaled_product(source, stacked.a[own].T, stacked.scale) for source, own in sources]
            narrow = torch.cat(thin, 1) if thin[1:] else thin[0]
            output = narrow @ stacked.b.T
        for rows, part in _dense_parts(list(map(Weight, stored, formats)), x.dtype, ctx.width, backend):
            output[:, rows].addmm_(x, part.T, beta=int(stacked is not None))
        needs_x = any(ctx.needs_input_grad[2 : 2 + len(stored)]) or (updates and not dropped)
        ctx.save_for_backward(x if needs_x else None, narrow, *stored, *dropped)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        formats, outputs, _, stacked, backend = ctx.layout
        x, narrow, *rest = ctx.saved_tensors
        stored, dropped, needs_grad_x = rest[: len(formats)], rest[len(formats) :], ctx.needs_input_grad[1]
        grad_x, grad_weights, grad_updates = None, [None] * len(stored), []
        if stacked is not None:
            grad_narrow = _scaled_product(grad, stacked.b, stacked.scale)
            grad_a = None if dropped else wide_product(grad_narrow.T, x, backend)
            for number, (layer, own) in enumerate(zip(ctx.adapted, ctx.ranks, strict=True)):
                grad_updates += [
                    wide_product(grad_narrow[:, own].T, dropped[number], backend) if grad_a is None else grad_a[own],
                    wide_product(grad[:, outputs[layer]].T, narrow[:, own], backend),
                    grad_narrow[:, own] @ stacked.a[own] if dropped and needs_grad_x else None,
                ]
            if needs_grad_x and not dropped:
                grad_x = grad_narrow @ stacked.a
        if needs_grad_x:
            for rows, part in _dense_parts(list(map(Weight, stored, formats)), grad.dtype, ctx.width, backend):
                grad_x = grad[:, rows] @ part if grad_x is None else grad_x.addmm_(grad[:, rows], part)
        if any(trained := ctx.needs_input_grad[2 : 2 + len(stored)]):
            whole = wide_product(grad.T, x, backend) if stored[0].dtype == torch.float32 else grad.T @ x
            grad_weights = [whole[rows] if wanted else None for rows, wanted in zip(outputs, trained, strict=True)]  # type: ignore[misc]
        return None, grad_x, *grad_weights, *grad_updates
