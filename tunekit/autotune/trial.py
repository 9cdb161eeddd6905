"""One trial, as its own processes see it: a few steps of the real run, timed, with nothing saved."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any

from tunekit import launch, world
from tunekit.batch import Example
from tunekit.data import Loader
from tunekit.errors import UserError
from tunekit.history import Metrics
from tunekit.ops.backend import is_out_of_memory
from tunekit.ops.device_memory import peak_memory
from tunekit.parallel.microbatches import cut
from tunekit.parallel.replicas import deal
from tunekit.plan import Plan, data_parallel_size
from tunekit.training.trainer import Trainer

_UNTIMED = 2
_SCANNED_ROWS = 4096


def measure(recipe: str, config: str, steps: int) -> dict[str, float]:
    trainer: Trainer = launch.build(recipe, config, [])
    trainer.source.loader = _TrialSteps(trainer.data, trainer.engine.training_plan, steps)
    trainer.hooks = list(filter(_may_change_the_step, trainer.hooks))
    with ExitStack() as resources:
        trainer.start(trainer.load(resources))
        timed = [_checked_step(trainer) for _ in range(_UNTIMED + steps)][_UNTIMED:]
    shared = [name for name in timed[0] if all(isinstance(each.get(name), Real) for each in timed)]
    means = {name: fmean(each[name] for each in timed) for name in shared if name != "step"}
    rows = fmean(len(trainer.data[_UNTIMED + number]) for number in range(steps))
    return means | {
        "samples_per_second": rows / means["seconds"],
        "tokens_per_second": means["tokens"] / means["seconds"],
        "peak_memory_bytes": max(world.gathered(peak_memory(trainer.engine.backend.device))),
    }


def ran_out_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    said = isinstance(error, UserError) and str(error).startswith("Out of memory")
    return said or is_out_of_memory(error) or ran_out_of_memory(error.__cause__)


def _may_change_the_step(hook: Any) -> bool:
    return getattr(hook, "in_trials", True) and not getattr(hook, "leader_only", False)


def _checked_step(trainer: Trainer) -> Metrics:
    number, plan = trainer.step + 1, trainer.runner.plan
    trainer.train_step()
    if trainer.step != number:
        raise UserError(f"A hook ended the trial after {trainer.step} step(s). Remove it for the search.")
    if trainer.runner.plan != plan:
        raise UserError(f"Out of memory in step {number}, which then ran again with a smaller plan.")
    if trainer.metrics.get("skipped"):  # a step without an update has neither its time nor its memory
        raise UserError(f"The loss or its gradient was not finite in step {number}.")
    return trainer.metrics


class _TrialSteps(Loader):
    """One row, whose update creates the optimizer's state; the fullest step, for the peak; then the run's first."""

    def __init__(self, real: Loader, plan: Plan, timed: int) -> None:
        super().__init__(real.dataset, real.global_batch_size, shuffle=real.shuffle, seed=real.seed)
        self._real, self._length = real, max(len(real), _UNTIMED + timed)
        self._untimed = [real[0][:1], _fullest_step(real, plan)]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> list[Example]:
        return self._untimed[index] if index < _UNTIMED else self._real[(index - _UNTIMED) % len(self._real)]


def _fullest_step(data: Loader, plan: Plan) -> list[Example]:
    """Of the run's early steps and one with its longest row, that with the largest micro-batch."""

    def largest(step: Sequence[Example]) -> int:
        shares = deal(step, data_parallel_size(plan, world.size()), plan.share_prefixes)
        budget = plan.microbatch_tokens or 1
        return max(each.tokens for share in shares if share for each in cut(share, budget, plan.share_prefixes))

    longest = [data.dataset[int(data.dataset.entries[key].argmax())] for key in ("tokens", "longest")]
    early = list(islice(data, -(-_SCANNED_ROWS // data.global_batch_size)))
    return max([*([row, *early[0][1:]] for row in longest), *early], key=largest)
