"""Estimates how long a run's training steps take."""

from statistics import mean

import numpy as np

from tunekit.ops.rates import rates
from tunekit.parallel.timing import Passes, step_seconds
from tunekit.training.trainer import Trainer

_SAMPLED_STEPS = 16


def training_seconds(trainer: Trainer) -> float | None:
    """None for a device that is neither here nor named. The engine has chosen its plan."""
    engine, data = trainer.engine, trainer.data
    if (speed := rates(engine.backend)) is None:
        return None
    passes = [Passes(engine.model, True, engine.chosen.recompute)]
    if trainer.objective.reference:
        passes.append(Passes((engine.reference or engine).model, False))
    # Spread over an epoch, since a file's rows may be sorted by length.
    epoch = min(len(data), data.steps_per_epoch)
    count = min(epoch, _SAMPLED_STEPS)
    steps = (data[number] for number in ((np.arange(count) + 0.5) * epoch / count).astype(int).tolist())
    times = [step_seconds(passes, engine.microbatches(step, 0), engine.backend, engine.chosen, speed) for step in steps]
    return len(data) * mean(times)
