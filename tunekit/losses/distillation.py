"""Cross-entropy mixed with a divergence from a teacher's distribution, at each target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated

import torch
from annotated_types import Ge, Gt, Le
from torch import Tensor

from tunekit.batch import Batch
from tunekit.errors import UserError
from tunekit.losses.objective import Objective, ReferenceScorer
from tunekit.modules.head import Score, target_log_probs

_Temperature = Annotated[float, Gt(0)]


class SymmetricKL:
    """`sym_kd_ratio` of the forward divergence, and the rest of the reverse.

    Both models' logits are divided by `temperature`, and the result is multiplied by its square.
    """

    def __init__(self, *, sym_kd_ratio: Annotated[float, Ge(0), Le(1)] = 0.5, temperature: _Temperature = 1.0) -> None:
        self._forward_share, self._temperature = sym_kd_ratio, temperature

    def __call__(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        share, heat = self._forward_share, self._temperature
        student, teacher = ((each if heat == 1 else each / heat).log_softmax(-1) for each in (logits, teacher_logits))
        if share in (0, 1):
            weights = teacher.exp() if share else -student.exp()
        else:
            weights = share * teacher.exp() - (1 - share) * student.exp()
        return (weights * (teacher - student)).sum(-1) * heat**2


class ForwardKL(SymmetricKL):
    """KL(teacher || student): the student covers all that the teacher finds likely."""

    def __init__(self, *, temperature: _Temperature = 1.0) -> None:
        super().__init__(sym_kd_ratio=1, temperature=temperature)


class ReverseKL(SymmetricKL):
    """KL(student || teacher): the student avoids all that the teacher finds unlikely."""

    def __init__(self, *, temperature: _Temperature = 1.0) -> None:
        super().__init__(sym_kd_ratio=0, temperature=temperature)


class Distillation(Objective):
    """`kd_ratio` of `kd_loss`, and the rest of cross-entropy. `kd_loss` maps both models' logits to a value a row."""

    uses_reference = reads_reference_logits = True

    def __init__(self, kd_loss: Callable[[Tensor, Tensor], Tensor], kd_ratio: float = 0.5) -> None:
        if isinstance(kd_ratio, bool) or not isinstance(kd_ratio, int | float) or not 0 <= kd_ratio <= 1:
            raise UserError(f"kd_ratio is {kd_ratio!r}, but it is the teacher's share of the loss. Choose 0 to 1.")
        if not callable(kd_loss):
            raise UserError("kd_loss must be a divergence, such as tunekit.losses.ForwardKL or ReverseKL.")
        self._divergence, self._ratio = kd_loss, kd_ratio

    def prepare(self, batch: Batch, runner: ReferenceScorer) -> tuple[Batch, Score]:
        """Both heads run a chunk at a time. To find a chunk's rows, row numbers stand in for the targets."""
        hidden = runner.reference_scores(batch, None)

        def score(logits: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
            return self._compare(logits, batch.head_targets[rows], runner.reference_logits(hidden[rows]))

        return replace(batch, head_targets=torch.arange(len(hidden), device=hidden.device)), score

    def _compare(self, logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> tuple[Tensor, ...]:
        common = min(logits.shape[1], teacher_logits.shape[1])  # the rest is one model's padding
        divergence = self._divergence(logits[:, :common], teacher_logits[:, :common])
        entropy = -target_log_probs(logits, targets)
        return entropy.lerp(divergence, self._ratio), entropy.detach(), divergence.detach()

    def loss(self, scores: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        return dict(zip(("loss", "cross_entropy", "kd_loss"), scores.sum(0), strict=True))
