"""Measures the loss on held-out examples."""

from collections.abc import Sequence

import torch

from tunekit.batch import Example
from tunekit.training.hook import Hook, Metrics
from tunekit.training.trainer import Trainer

_EXAMPLES_AT_A_TIME = 256


class Validate(Hook):
    """Adds `val_loss` before the first step, after the last, and every `every_n_steps` (by default each epoch)."""

    def __init__(self, examples: Sequence[Example], *, every_n_steps: int | None = None) -> None:
        self._examples, self._interval = examples, every_n_steps

    def on_start(self, trainer: Trainer) -> None:
        trainer.metrics |= self._measure(trainer)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.step % (self._interval or trainer.data.steps_per_epoch) == 0 or trainer.step == trainer.total_steps:
            metrics |= self._measure(trainer)

    @torch.no_grad()
    def _measure(self, trainer: Trainer) -> Metrics:
        trainer.model.eval()
        totals: dict[str, float] = {}
        count = 0.0
        for start in range(0, len(self._examples), _EXAMPLES_AT_A_TIME):
            examples = self._examples[start : start + _EXAMPLES_AT_A_TIME]
            count += trainer.objective.count(examples)
            for name, value in trainer.engine.run(examples, trainer.objective, 1)[0].items():
                totals[name] = totals.get(name, 0.0) + float(value)
        return {f"val_{name}": total / (count or 1) for name, total in totals.items()}
