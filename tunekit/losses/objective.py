"""The interface of a loss, and cross-entropy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

from tunekit.batch import Batch, Example
from tunekit.modules.head import target_log_probs


class Objective(ABC):
    """A step minimises the sum of `loss` over its micro-batches, divided by the `count` of its examples.

    So the gradient does not depend on how the step is cut into micro-batches.
    """

    paired = False  # each example is a chosen and a rejected sequence
    # What it needs of a frozen model. With "scores", `loss` gets [S, 2]: both models' log-probabilities of the targets.
    # With "logits", `compare` takes the place of `score`.
    reference: Literal["scores", "logits"] | None = None

    def count(self, examples: Sequence[Example]) -> float:
        """What the summed loss is divided by: here, the number of targets."""
        return sum(example.target_count for example in examples)

    # Reduces a chunk of fp32 logits [n, vocabulary] and their targets [n] to scores [n] or [n, k]. Override it with a
    # method. A row's scores may depend only on that row, and on no trained parameter other than the model's.
    score = staticmethod(target_log_probs)

    def compare(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @abstractmethod
    def loss(self, scores: Tensor, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """The micro-batch's summed loss, from the scores of its S targets.

        To log more, return a mapping of sums with the loss under "loss". Each is divided by `count`.
        """


class ChunkedCrossEntropy(Objective):
    """The mean cross-entropy of the step's targets."""

    def loss(self, scores: Tensor, batch: Batch) -> Tensor:
        return -scores.sum()
