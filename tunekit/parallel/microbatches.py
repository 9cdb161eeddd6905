"""Cuts a step's examples into micro-batches, keeping those that share a prefix together."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tunekit.batch import Example, common_prefix, tree_size

_OVERHEAD = 32  # what starting a micro-batch costs at the least, in tokens


class Microbatch(NamedTuple):
    examples: list[Example]
    tokens: int  # after sharing; at most this many


def tokens_alone(example: Example, share_prefixes: bool) -> int:
    """The tokens that an example computes in a micro-batch of its own."""
    return tree_size(example.sequences) if share_prefixes else example.token_count


def lined_up(examples: Sequence[Example], share_prefixes: bool) -> tuple[Sequence[Example], np.ndarray, np.ndarray]:
    """The examples in order, the tokens of each alone, and those that it shares with the one before."""
    if share_prefixes:
        examples = sorted(examples, key=lambda example: example.sequences[-1].tokens.tobytes())
    last = [example.sequences[-1].tokens for example in examples]
    shared = [0, *(common_prefix(a, b) * share_prefixes for a, b in pairwise(last))]
    alone = [tokens_alone(example, share_prefixes) for example in examples]
    return examples, np.array(alone, int), np.array(shared[: len(alone)], int)


def cut(examples: Sequence[Example], budget: int, share_prefixes: bool) -> list[Microbatch]:
    """Micro-batches of at most `budget` tokens. An example that is longer than that runs alone.

    In sorted order, examples with a common prefix are neighbours. Of all the ways to cut that order, this takes the
    cheapest: few micro-batches, few prefixes computed twice, and even sizes where that costs nothing.
    """
    examples, alone, shared = lined_up(examples, share_prefixes)
    running = np.concatenate([[0], np.cumsum(alone - shared)])

    cost, starts = np.zeros(len(examples) + 1), [0]
    for stop in range(1, len(examples) + 1):
        sizes = running[stop] - running[:stop] + shared[:stop]  # of examples[start:stop], for every start
        options = cost[:stop] + _OVERHEAD + sizes + sizes * (sizes / budget / 100)
        options[:-1][sizes[:-1] > budget] = np.inf
        starts.append(int(options.argmin()))
        cost[stop] = options.min()

    microbatches, stop = [], len(examples)
    while stop:
        start = starts[stop]
        microbatches.append(Microbatch(list(examples[start:stop]), int(running[stop] - running[start] + shared[start])))
        stop = start
    return microbatches[::-1]


def cut_in_step(
    shares: Sequence[Sequence[Example]], own: int, budget: int, share_prefixes: bool
) -> list[list[Example]]:
    """The micro-batches of one of several shares that must all run equally many. An empty one stands for filler.

    Those ranks wait for each other in every pass, so a share that needs fewer is cut finer.
    """
    cuts = [cut(share, budget, share_prefixes) for share in shares]
    count, chosen = max(1, *map(len, cuts)), cuts[own]
    if 0 < len(chosen) < count:
        even = sum(each.tokens for each in chosen) / count
        finer = (cut(shares[own], min(budget, round(even * slack) + 1), share_prefixes) for slack in (1.05, 1.2, 1.5))
        chosen = next((each for each in finer if len(each) <= count), chosen)
    return [each.examples for each in chosen] + [[] for _ in range(count - len(chosen))]
