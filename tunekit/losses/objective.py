"""The interface of a loss, and cross-entropy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from tunekit.batch import Batch, Example
from tunekit.modules.head import LogProbs, Score


class ReferenceScorer(Protocol):
    """The runner, as an objective sees it. It scores with a teacher, or else with the model that the run began with."""

    def reference_scores(self, batch: Batch, score: Score | None = ...) -> Tensor:
        """The reference's scores of the targets, by default their log-probabilities. With None, its head's input."""

    def reference_logits(self, hidden: Tensor) -> Tensor:
        """The fp32 logits of some rows of that input."""


class Objective(ABC):
    """A step minimises the sum of `loss` over its micro-batches, divided by the `count` of its examples.

    So the gradient does not depend on how the step is cut into micro-batches.
    """

    paired = False  # each example is a chosen and a rejected sequence
    # What `prepare` asks of the runner, so that the plan makes room for it.
    uses_reference = False
    reads_reference_logits = False

    def count(self, examples: Sequence[Example]) -> float:
        """What the summed loss is divided by: here, the number of targets."""
        return sum(example.target_count for example in examples)

    # Reduces a chunk of fp32 logits [n, vocabulary] and their targets [n] to scores [n] or [n, k]. Override it with a
    # method. A row's scores may depend only on that row, and on no trained parameter other than the model's.
    score = staticmethod(LogProbs())

    def prepare(self, batch: Batch, runner: ReferenceScorer) -> tuple[Batch, Score]:
        """Run any frozen pass on a micro-batch. Returns the batch that the model and `loss` get, and how to score it.

        The ranks of a split model make such passes together, so none may skip one, even for a batch without examples.
        """
        return batch, self.score

    @abstractmethod
    def loss(self, scores: Tensor, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """The micro-batch's summed loss, from the scores of its S targets.

        To log more, return a mapping of sums with the loss under "loss". Each is divided by `count`.
        """


class ChunkedCrossEntropy(Objective):
    """The mean cross-entropy of the step's targets."""

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return -scores.sum()
