"""The output head, a part at a time, so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunekit.modules.linear import Linear
from tunekit.ops.backend import Backend
from tunekit.ops.head import log_probs
from tunekit.ops.product import add_product

# Takes logits [n, vocabulary] and target ids [n]. Returns [n] or [n, k]; each row depends on its own logits alone.
# It may return the k columns as a tuple, whose last ones may be detached: those cost no backward pass.
Score = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, ...]]


@dataclass(frozen=True)
class LogProbs:
    """The score that needs no whole row of logits: each target's log-probability and, if asked, the entropy."""

    temperature: float = 1.0
    entropy: bool = False
    fused: bool = True  # false computes whole rows of logits all the same

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits if self.temperature == 1 else logits / self.temperature
        scores = -F.cross_entropy(logits, targets, reduction="none")
        if not self.entropy:
            return scores
        log_p = logits.log_softmax(-1)
        return torch.stack([scores, -(log_p.exp() * log_p).sum(-1)], 1)


target_log_probs = LogProbs()


def score_in_chunks(head: Linear, hidden: Tensor, targets: Tensor, score: Score, backend: Backend) -> Tensor:
    def run(rows: Tensor, row_targets: Tensor) -> Tensor | tuple[Tensor, ...]:
        return score(head(rows, backend).float(), row_targets)

    if is_plain(head) and isinstance(score, LogProbs) and score.fused and backend.streams_head:
        scores, entropy = log_probs(hidden, head.weight, targets, score.temperature, score.entropy, backend)
        return scores if entropy is None else torch.stack([scores, entropy], 1)
    if is_plain(head) and head.weight.requires_grad:
        scores = _TrainedHead.apply(hidden, head.weight, targets, score, backend)
        return scores
    frozen, parts = not any(parameter.requires_grad for parameter in head.parameters()), []
    for rows, row_targets in zip(hidden.split(backend.head_chunk), targets.split(backend.head_chunk), strict=True):
        if frozen and rows.requires_grad:
            parts.append(_FrozenHead.apply(rows, row_targets, run))
        else:
            parts.append(_joined(checkpoint(run, rows, row_targets, use_reentrant=False)))
    return torch.cat(parts)


def is_plain(head: Linear) -> bool:
    """Whether it has no adapter, not even one that is switched off."""
    return type(head) is Linear


def _joined(scores: Tensor | tuple[Tensor, ...]) -> Tensor:
    return torch.stack(scores, 1) if isinstance(scores, tuple) else scores


class _TrainedHead(torch.autograd.Function):
    """Converts the weight once for each pass, and adds every chunk's part into one gradient of it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: Score, backend: Backend) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.score, ctx.backend, dense = score, backend, weight.to(hidden.dtype)
        chunks = zip(hidden.split(backend.head_chunk), targets.split(backend.head_chunk), strict=True)
        return torch.cat([_joined(score((rows @ dense.T).float(), row_targets)) for rows, row_targets in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        dense, grad_weight, grad_rows = weight.to(hidden.dtype), torch.zeros_like(weight), []
        chunks = (each.split(ctx.backend.head_chunk) for each in (hidden, targets, grad))
        for rows, row_targets, upstream in zip(*chunks, strict=True):
            logits = (rows @ dense.T).requires_grad_()
            with torch.enable_grad():
                scores = _joined(ctx.score(logits.float(), row_targets))
            (grad_logits,) = torch.autograd.grad(scores, logits, upstream)
            grad_rows.append(grad_logits @ dense)
            add_product(grad_weight, grad_logits.T, rows, ctx.backend)
        return torch.cat(grad_rows), grad_weight, None, None, None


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
