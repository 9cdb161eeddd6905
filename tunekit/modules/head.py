"""The output head, a chunk of rows at a time, so that the full logits never exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunekit.modules.backend import Backend
from tunekit.modules.linear import Linear, blocks

# Takes logits [n, vocabulary] and target ids [n]. Returns [n] or [n, k]; each row depends on its own logits alone.
# It may return the k columns as a tuple, whose last ones may be detached: those cost no backward pass.
Score = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...]]


def target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each row's target."""
    return -F.cross_entropy(logits, targets, reduction="none")


def scoring_like(head: Linear) -> Score:
    """`target_log_probs` for another head, on the path that this one takes, so that equal weights give equal scores."""
    return target_log_probs if _is_frozen(head) else partial(target_log_probs)


def score_in_chunks(head: Linear, hidden: Tensor, targets: Tensor, score: Score, backend: Backend) -> Tensor:
    def run(rows: Tensor, row_targets: Tensor) -> Tensor | tuple[Tensor, ...]:
        return score(head(rows).float(), row_targets)

    frozen = _is_frozen(head)
    if frozen and score is target_log_probs and backend.streams_head:
        scores: Tensor = _StreamedLogProbs.apply(hidden, head.weight, targets, backend.head_tile)
        return scores
    parts = []
    for rows, row_targets in zip(hidden.split(backend.head_chunk), targets.split(backend.head_chunk), strict=True):
        if frozen and rows.requires_grad:
            parts.append(_FrozenHead.apply(rows, row_targets, run))
        else:
            parts.append(_joined(checkpoint(run, rows, row_targets, use_reentrant=False)))
    return torch.cat(parts)


def _is_frozen(head: Linear) -> bool:
    return not any(parameter.requires_grad for parameter in head.parameters())


def _joined(scores: Tensor | tuple[Tensor, ...]) -> Tensor:
    return torch.stack(scores, 1) if isinstance(scores, tuple) else scores


class _StreamedLogProbs(torch.autograd.Function):
    """`target_log_probs` of a frozen head and their gradient, in one pass over the vocabulary, a tile at a time.

    The gradient is the target's row less the probability-weighted mean of all rows, so running sums suffice. The
    target is kept out of those sums: for a confident row it would drown the rest in rounding.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, tile: int) -> Tensor:
        own_rows = weight.index_select(0, targets).float()
        own = (hidden * own_rows).sum(1, keepdim=True)
        peak, others, mean_row = own, torch.zeros_like(own), torch.zeros_like(own_rows)
        for rows, block in blocks(weight, hidden.dtype, weight.shape[1], max(256, tile // len(hidden) // 256 * 256)):
            logits = (hidden @ block.T).float()
            offset = targets[:, None] - rows.start
            inside = offset.clamp(0, len(block) - 1)
            logits.scatter_add_(1, inside, torch.where(offset == inside, -torch.inf, 0.0))
            new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
            odds, shrink, peak = logits.sub_(new_peak).exp_(), (peak - new_peak).exp_(), new_peak
            others.mul_(shrink).add_(odds.sum(1, keepdim=True))
            if ctx.needs_input_grad[0]:
                mean_row.mul_(shrink).add_(odds.to(hidden.dtype) @ block)
        total = others + (own - peak).exp()
        ctx.save_for_backward(own_rows.mul_(others).sub_(mean_row).div_(total))
        return (own - peak - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None


class _FrozenHead(torch.autograd.Function):
    """Takes each score's gradient while the logits are at hand, so the backward pass need not compute them again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, run: Score) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            scores = run(hidden, targets)
            columns = scores if isinstance(scores, tuple) else scores.reshape(len(hidden), -1).unbind(1)
            last = max(number for number, column in enumerate(columns) if column.requires_grad)
            slopes = [
                torch.autograd.grad(column.sum(), hidden, retain_graph=number < last)[0]
                for number, column in enumerate(columns[: last + 1])
            ]
        ctx.save_for_backward(torch.stack(slopes, 1))
        return _joined(scores).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return (grad.reshape(len(grad), -1, 1)[:, : slopes.shape[1]] * slopes).sum(1), None, None
