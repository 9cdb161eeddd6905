"""Which candidate to try next, given the trials so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tunekit.autotune.space import Candidate, matches
from tunekit.config.search import Search
from tunekit.terminal import gigabytes

Outcome = Literal["ok", "out of memory", "crashed", "timed out"]
_SPEEDS = {"samples_per_second": True, "tokens_per_second": True, "seconds": False}  # and whether more is faster


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int
    candidate: Candidate
    outcome: Outcome
    microbatch_tokens: int = 0
    estimated_memory_bytes: int = 0
    wall_seconds: float = 0
    metrics: dict[str, float] = field(default_factory=dict)
    cause: str = ""

    def under(self, memory_limit: int | None) -> "Trial":
        """The limit is applied afterwards, so that a search can go on under another."""
        if memory_limit and (peak := self.metrics.get("peak_memory_bytes", 0)) > memory_limit:
            cause = f"Its peak of {gigabytes(peak)} is over autotune.memory_limit."
            return replace(self, outcome="out of memory", cause=cause)
        return self


def ranked(trials: Sequence[Trial], search: Search) -> list[Trial]:
    """The successes, best first."""
    succeeded = [trial for trial in trials if trial.outcome == "ok"]
    return sorted(succeeded, key=lambda trial: trial.metrics[search.metric], reverse=search.maximizes)


def next_candidate(candidates: Sequence[Candidate], trials: Sequence[Trial], search: Search) -> Candidate | None:
    left = undecided(candidates, trials, search)
    return left[0] if left else next(_second_looks(candidates, trials, search), None)


def undecided(candidates: Sequence[Candidate], trials: Sequence[Trial], search: Search) -> list[Candidate]:
    """Those that were not tried, and whose verdict follows from no trial, in the order to try them."""
    seeks_speed = _SPEEDS.get(search.metric) == search.maximizes
    succeeded = [trial.candidate for trial in trials if trial.outcome == "ok"]
    left = [
        candidate
        for candidate in _untried(candidates, trials)
        if not (seeks_speed and any(_is_thriftier(candidate, other) for other in succeeded))
    ]
    if search.need_baseline:
        left.sort(key=lambda each: (each.tensor, each.pipeline, each.shard, each.thrift), reverse=True)
        if not succeeded:
            return left
        left.sort(key=lambda each: -each.micro_batch_size)
    return sorted(left, key=lambda each: [not matches(each, pattern) for pattern in search.schedule_prior])


def _untried(candidates: Sequence[Candidate], trials: Sequence[Trial]) -> list[Candidate]:
    """Less those that need more memory than one that ran out of it."""
    tried = {trial.candidate for trial in trials}
    too_large = [trial.candidate for trial in trials if trial.outcome == "out of memory"]
    return [each for each in candidates if each not in tried and not any(_is_thriftier(x, each) for x in too_large)]


def _is_thriftier(one: Candidate, other: Candidate) -> bool:
    """Or equal. This is every verdict that comparing one dimension at a time, and passing it on, could reach."""
    return one.layout == other.layout and all(a >= b for a, b in zip(one.thrift, other.thrift, strict=True))


def _second_looks(candidates: Sequence[Candidate], trials: Sequence[Trial], search: Search) -> Iterator[Candidate]:
    """The next smaller micro-batch of each layout's best trial, so that it shrinks for as long as that pays.

    A larger one is not always faster: it may outgrow a CPU's caches, or leave a pipeline's stages waiting.
    """
    untried = set(_untried(candidates, trials))
    best: dict[tuple[int, ...], Candidate] = {}
    for trial in ranked(trials, search):
        best.setdefault(trial.candidate.layout, trial.candidate)
    for leader in best.values():
        smaller = [
            each
            for each in candidates
            if each.micro_batch_size < leader.micro_batch_size
            and each._replace(micro_batch_size=leader.micro_batch_size) == leader
        ]
        if smaller and (nearest := max(smaller, key=lambda each: each.micro_batch_size)) in untried:
            yield nearest
