"""Deals examples into optimizer steps."""

from collections.abc import Iterator, Sequence

import numpy as np

from tunekit.batch import Example
from tunekit.data.examples import as_examples
from tunekit.errors import UserError


class Loader:
    """A step's examples depend only on the seed and the step's number. An epoch's last step may be short."""

    def __init__(
        self,
        dataset: Sequence[Example],
        global_batch_size: int,
        *,
        epochs: int = 1,
        max_steps: int | None = None,
        max_steps_per_epoch: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        self.dataset = as_examples(dataset)
        self.global_batch_size = global_batch_size
        self._epochs, self._max_steps, self._max_steps_per_epoch = epochs, max_steps, max_steps_per_epoch
        self._shuffle, self._seed = shuffle, seed

    @property
    def steps_per_epoch(self) -> int:
        if not len(self.dataset):
            raise UserError("The dataset has no examples to train on.")
        steps = -(-len(self.dataset) // self.global_batch_size)
        return min(steps, self._max_steps_per_epoch or steps)

    def __len__(self) -> int:
        return self._max_steps or self._epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[list[Example]]:
        return ([self.dataset[number] for number in numbers] for numbers in self._numbers())

    def _numbers(self) -> Iterator[list[int]]:
        rows, size = len(self.dataset), self.global_batch_size
        for step in range(len(self)):
            epoch, within = divmod(step, self.steps_per_epoch)
            if within == 0:
                order = (
                    np.random.RandomState(_words(self._seed, epoch)).permutation(rows)
                    if self._shuffle
                    else np.arange(rows)
                )
            yield order[within * size : (within + 1) * size].tolist()


def _words(seed: int, epoch: int) -> list[int]:
    """A seed for RandomState, whose stream NumPy has promised never to change."""
    return [*divmod(seed, 2**32), epoch]
