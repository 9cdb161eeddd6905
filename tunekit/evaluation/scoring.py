"""Scores sequences through the engine, so that any layout of processes gives the same result.

Call these inside `engine.evaluating()`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tunekit import world
from tunekit.batch import Batch, Example, TokenSequence
from tunekit.losses import ChunkedCrossEntropy, Objective
from tunekit.parallel import Engine

# Laid out at a time, for each share. More would gain little sharing, and cutting them takes quadratic time.
_MOST_EXAMPLES, _MOST_TOKENS = 512, 1 << 18


def continuation(context: Sequence[int], targets: Sequence[int], limit: int) -> TokenSequence:
    """The model reads the last `limit` tokens before the final target."""
    tokens = np.array([*context, *targets][-limit - 1 :])
    return TokenSequence(tokens, np.arange(len(tokens)) >= len(tokens) - len(targets))


def scored(
    engine: Engine, examples: Iterable[Example], objective: Objective | None = None
) -> Iterator[tuple[Example, np.ndarray]]:
    """Each example, with the summed scores of each of its sequences: log-probabilities, unless `objective` says."""
    for group in _groups(examples, engine.chosen.shares):
        yield from zip(group, run_scored(engine, group, objective or ChunkedCrossEntropy())[1], strict=True)


def run_scored(
    engine: Engine, examples: Sequence[Example], objective: Objective
) -> tuple[dict[str, Tensor], list[np.ndarray]]:
    """The objective's sums, and each example's scores by sequence. Every process calls this, and gets them all."""
    recorder = _Recorder(objective)
    totals, _ = engine.run(examples, recorder, 1)
    own = {n: recorder.sums[each].cpu().double().numpy() for n, each in enumerate(examples) if each in recorder.sums}
    # Tensor peers score the same rows, and the earlier stages of a pipeline none.
    found = {number: sums for part in world.gathered(own) for number, sums in part.items()}
    return totals, [found[number] for number in range(len(examples))]


class _Recorder(Objective):
    """Passes everything on to an objective, and notes the sum of each sequence's scores."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self.score = objective, objective.score
        self.reference = objective.reference
        self.sums: dict[Example, Tensor] = {}

    def compare(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> tuple[Tensor, ...]:
        return self._objective.compare(logits, targets, teacher_logits)

    def loss(self, scores: Tensor, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        parts = iter(scores.split([int(each.mask.sum()) for example in batch.examples for each in example.sequences]))
        for example in batch.examples:
            self.sums[example] = torch.stack([next(parts).sum(0) for _ in example.sequences])
        return self._objective.loss(scores, batch)


def _groups(examples: Iterable[Example], shares: int) -> Iterator[list[Example]]:
    group: list[Example] = []
    tokens = 0
    for example in examples:
        group.append(example)
        tokens += example.token_count
        if len(group) >= _MOST_EXAMPLES * shares or tokens >= _MOST_TOKENS * shares:
            yield group
            group, tokens = [], 0
    if group:
        yield group
