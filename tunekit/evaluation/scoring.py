"""Scores sequences through the runner, so that any mesh of ranks gives the same result."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tunekit.batch import Example, TokenSequence
from tunekit.losses import ChunkedCrossEntropy, Objective
from tunekit.parallel.runner import Runner

# Laid out at a time, for each share. More would gain little sharing, and cutting them takes quadratic time.
_MOST_EXAMPLES, _MOST_TOKENS = 512, 1 << 18


def continuation(context: Sequence[int], targets: Sequence[int], limit: int) -> TokenSequence:
    """The model reads the last `limit` tokens before the final target."""
    tokens = np.array([*context, *targets][-limit - 1 :])
    return TokenSequence(tokens, np.arange(len(tokens)) >= len(tokens) - len(targets))


def scored(
    runner: Runner, examples: Iterable[Example], objective: Objective | None = None
) -> Iterator[tuple[Example, np.ndarray]]:
    """Each example, with the summed scores of each of its sequences: log-probabilities, unless `objective` says."""
    for group in _groups(examples, runner.mesh.data_parallel):
        yield from zip(group, runner.score(group, objective or ChunkedCrossEntropy())[1], strict=True)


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
