"""Deals examples into optimizer steps."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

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
        self.shuffle, self.seed = shuffle, seed
        self._order = lru_cache(maxsize=1)(self._draw_order)

    @property
    def steps_per_epoch(self) -> int:
        if not len(self.dataset):
            raise UserError("The dataset has no examples to train on.")
        steps = -(-len(self.dataset) // self.global_batch_size)
        return min(steps, self._max_steps_per_epoch or steps)

    def __len__(self) -> int:
        return self._max_steps or self._epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[list[Example]]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> list[Example]:
        """The examples of a step, counted from 0."""
        epoch, within = divmod(index, self.steps_per_epoch)
        start = within * self.global_batch_size
        return [self.dataset[number] for number in self._order(epoch)[start : start + self.global_batch_size].tolist()]

    def _draw_order(self, epoch: int) -> np.ndarray:
        # NumPy has promised never to change RandomState's stream, which resuming after an upgrade relies on.
        random = np.random.RandomState([*divmod(self.seed, 2**32), epoch])
        return random.permutation(len(self.dataset)) if self.shuffle else np.arange(len(self.dataset))
