"""The output head, a chunk of rows at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Takes logits [n, vocabulary] and target ids [n]. Returns [n] or [n, k]; each row depends on its own logits alone.
Score = Callable[[Tensor, Tensor], Tensor]


def target_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """The log-probability of each row's target."""
    scores: Tensor = _TargetLogProb.apply(logits, targets)
    return scores


def score_in_chunks(head: nn.Module, hidden: Tensor, targets: Tensor, score: Score, chunk: int) -> Tensor:
    def run(rows: Tensor, row_targets: Tensor) -> Tensor:
        return score(head(rows).float(), row_targets)

    frozen = not any(parameter.requires_grad for parameter in head.parameters())
    parts = []
    for rows, row_targets in zip(hidden.split(chunk), targets.split(chunk), strict=True):
        if frozen and rows.requires_grad and torch.is_grad_enabled():
            parts.append(_FrozenHead.apply(rows, row_targets, run))
        else:
            parts.append(checkpoint(run, rows, row_targets, use_reentrant=False))
    return torch.cat(parts)


class _FrozenHead(torch.autograd.Function):
    """Takes each score's gradient while the logits are at hand, so the backward pass need not compute them again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, run: Score) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            scores = run(hidden, targets)
            columns = [scores] if scores.ndim == 1 else scores.flatten(1).unbind(1)
            slopes = [
                torch.autograd.grad(column.sum(), hidden, retain_graph=column is not columns[-1])[0]
                for column in columns
            ]
        ctx.save_for_backward(torch.stack(slopes, 1))
        return scores.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return (grad.reshape(len(grad), -1, 1) * slopes).sum(1), None, None


class _TargetLogProb(torch.autograd.Function):
    """Needs one more array of the logits' size in each pass; autograd's needs two in the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1)
        ctx.save_for_backward(log_probs, targets)
        return log_probs.gather(1, targets[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        log_probs, targets = ctx.saved_tensors
        grad = grad[:, None]
        return log_probs.exp().mul_(-grad).scatter_add_(1, targets[:, None], grad), None
