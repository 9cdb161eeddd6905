"""What every evaluator does, and a list of them taken together."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any

from annotated_types import Gt, MinLen

from tunekit import world
from tunekit.batch import Example
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import Missing, UserError
from tunekit.models.spec import ModelSpec
from tunekit.parallel.runner import Runner
from tunekit.terminal import console, printable

Count = Annotated[int, Gt(0)]
Label = Annotated[str, MinLen(1)]


class Evaluator(ABC):
    """Making one reads nothing."""

    names: list[str]  # of its metrics, or of their groups

    @abstractmethod
    def missing(self) -> list[str]:
        """A short line for each file that is absent, and each dataset that cannot be fetched."""

    @abstractmethod
    def prepare(self, tokenizer: ChatTokenizer, spec: ModelSpec) -> str:
        """Read and check the data, before the weights load. Returns a fingerprint of what will be measured."""

    @abstractmethod
    def sample(self) -> list[Example]:
        """Some of the examples, to choose a plan by."""

    @abstractmethod
    def measure(self, runner: Runner) -> dict[str, float]:
        """Every rank calls this, and gets the same result."""


class Suite:
    def __init__(self, evaluators: Sequence[Any]) -> None:
        if others := [each for each in evaluators if not isinstance(each, Evaluator)]:
            raise UserError(
                f"evaluators: {type(others[0]).__name__} is not an evaluator. Choose from tunekit.evaluation's "
                "Perplexity, Downstream, MultipleChoice and LMEval. Metrics of replies go under `metrics`."
            )
        self.evaluators: list[Evaluator] = list(evaluators)
        names = [name for each in self.evaluators for name in each.names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"evaluators: two would report {twice[0]}. Remove one, or give it another `label`.")

    def missing(self) -> list[str]:
        return list(dict.fromkeys(line for each in self.evaluators for line in each.missing()))

    def prepare(self, tokenizer: ChatTokenizer, spec: ModelSpec, *settings: object) -> list[list[str]]:
        """Every process calls this. `settings` must be alike in all, as the data must."""
        if lines := self.missing():
            listed = "".join(f"\n  {line}" for line in lines)
            raise Missing(f"The evaluators lack these. Supply them, or remove those evaluators:{listed}")
        fingerprints = [[*each.names, each.prepare(tokenizer, spec)] for each in self.evaluators]
        first, *others = world.gathered((fingerprints, settings))
        if differing := [rank for rank, each in enumerate(others, 1) if each != first]:
            raise UserError(
                f"Ranks 0 and {differing[0]} differ in their evaluators. "
                "Give every machine the same files and settings."
            )
        return fingerprints

    def measure(self, runner: Runner) -> dict[str, float]:
        """Results are printed as they come, since a long list takes minutes."""
        results: dict[str, float] = {}
        width = max(len(name) for each in self.evaluators for name in each.names)
        for evaluator in self.evaluators:
            measured = evaluator.measure(runner)
            for name, value in measured.items():
                console.print(f"  {printable(name):<{max(width, *map(len, measured))}}  {value:.4f}")
            results |= measured
        return results


def most_rows(batch_size: int, max_batches: int | None) -> int | None:
    return None if max_batches is None else batch_size * max_batches
