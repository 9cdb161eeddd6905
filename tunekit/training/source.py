"""Where a step's examples come from."""

from tunekit.data import Loader
from tunekit.parallel.runner import Runner, StepInputs


class StepSource:
    """Gives each step the loader's examples. One that makes its own, as by sampling from the model, overrides this."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._ahead: dict[int, StepInputs] = {}

    def step(self, number: int, runner: Runner) -> StepInputs:
        """The step of that number, counted from 1."""
        return self._ahead.pop(number, None) or runner.lay_out(self.loader[number - 1])

    def prefetch(self, number: int, runner: Runner) -> None:
        """Lay a step out while the device computes the one before, whose update is still to come."""
        if number <= len(self.loader):
            self._ahead = {number: runner.lay_out(self.loader[number - 1])}
