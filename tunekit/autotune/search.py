"""The search itself. Every process takes the same decisions from the same trials, and the leader writes."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from tunekit import world
from tunekit.autotune import display, record
from tunekit.autotune.children import Children
from tunekit.autotune.rules import Trial, next_candidate, ranked
from tunekit.autotune.space import Candidate
from tunekit.autotune.survey import Estimate
from tunekit.autotune.trial import measure
from tunekit.config.search import Search
from tunekit.disk import remove, user_path
from tunekit.errors import UserError, suggest
from tunekit.terminal import console


def write_config(settings: Mapping[str, Any], scratch: Path, **changes: Any) -> str:
    """Children read a copy of the settings, so that editing the user's file cannot change a search midway."""
    (path := scratch / "settings.yaml").write_text(record.as_yaml({**settings, **changes}), "utf-8")
    return str(path)


@contextmanager
def _without(folder: Path) -> Iterator[None]:
    """Removes it before as well, since a search that was killed leaves it behind."""
    clear = partial(remove, folder) if world.is_leader() else lambda: None
    clear()
    try:
        yield
    finally:
        clear()


class Searcher:
    """`estimates` holds the candidates, in order. `state` may hold trials of others, from wider settings."""

    def __init__(
        self, recipe: str, settings: dict[str, Any], estimates: dict[Candidate, Estimate], state: record.State
    ) -> None:
        self._recipe, self._settings, self._estimates, self._state = recipe, settings, estimates, state
        self._search, self._folder = Search(**settings["autotune"]), user_path(settings["output_dir"])

    def run(self, children: Children, scratch: Path) -> dict[str, Any]:
        """The settings with the best plan."""
        search, state = self._search, self._state
        state.finished = False
        self._save()
        while candidate := next_candidate(list(self._estimates), self._eligible(), search):
            if limit := self._limit_reached():
                console.print(
                    f"The search stops at autotune.{limit}. To go on, raise it and set output_dir={self._folder}."
                )
                break
            state.trials.append(trial := self._try(candidate, children, scratch))
            self._save()
            display.show_trial(trial.under(search.memory_limit), search.metric)
        state.finished = True
        self._save()

        console.print(display.table(self._history(), search.metric), soft_wrap=False)
        if (best := self._best()) is None:
            last = [f"The last: {display.result(each, search.metric).rstrip('.')}. " for each in self._eligible()[-1:]]
            raise UserError(
                f"No trial succeeded with these settings. {''.join(last)}"
                f"{self._folder / record.HISTORY} has each cause, and {self._folder / record.LOGS} the logs."
            )
        count = f"{len(state.trials)} trial{'s' * (len(state.trials) > 1)}"
        console.print(f"Best of {count}: {display.describe(best.candidate)}: {display.result(best, search.metric)}")
        return self._with(best.candidate, best.microbatch_tokens)

    def _try(self, candidate: Candidate, children: Children, scratch: Path) -> Trial:
        search, (tokens, memory) = self._search, self._estimates[candidate]
        number = 1 + max((trial.number for trial in self._state.trials), default=0)
        own = self._folder / record.LOGS / ".running"  # a split model asks for a folder that all machines see
        afresh = {"output_dir": str(own), "resume_from_checkpoint": False, "load_path": None, "dry_run": False}
        config = write_config(self._with(candidate, tokens), scratch, **afresh)
        started = time.monotonic()
        with _without(own), display.running(number, candidate, self._history(), search.metric):
            call = partial(measure, self._recipe, config, search.trial_steps)
            ending = children.together(call, search.max_time_per_task)
        cause = ending.cause.encode(errors="replace").decode()
        if world.is_leader():
            record.write_log(self._folder, number, f"{children.log}{cause}\n")
        return Trial(
            number=number,
            candidate=candidate,
            outcome=ending.outcome,
            microbatch_tokens=tokens,
            estimated_memory_bytes=memory,
            wall_seconds=world.gathered(time.monotonic() - started)[0],
            metrics={name: value for name, value in (ending.value or {}).items() if math.isfinite(value)},
            cause=" ".join(cause.split()),
        )

    def _limit_reached(self) -> str | None:
        search, trials = self._search, self._state.trials
        if len(trials) >= search.task_limit:
            return "task_limit"
        spent = sum(trial.wall_seconds for trial in trials)
        return "max_search_time" if search.max_search_time and spent >= search.max_search_time else None

    def _judged(self) -> list[Trial]:
        metric = self._search.metric
        for trial in self._state.trials:
            if trial.outcome == "ok" and metric not in trial.metrics:
                raise UserError(
                    f"autotune.metric: a trial gives no number '{metric}'. {suggest(metric, trial.metrics)}"
                )
        return [trial.under(self._search.memory_limit) for trial in self._state.trials]

    def _eligible(self) -> list[Trial]:
        return [trial for trial in self._judged() if trial.candidate in self._estimates]

    def _best(self) -> Trial | None:
        return next(iter(ranked(self._eligible(), self._search)), None)

    def _history(self) -> list[Trial]:
        trials = self._judged()
        return ranked(trials, self._search) + [trial for trial in trials if trial.outcome != "ok"]

    def _with(self, candidate: Candidate, tokens: int) -> dict[str, Any]:
        return self._settings | {"plan": candidate.plan(self._settings["plan"], tokens)}

    def _save(self) -> None:
        if world.is_leader():
            record.write_state(self._folder, self._state)
            history, best = self._history(), self._best()
            record.write_history(self._folder, history, self._search.metric, self._settings["global_batch_size"])
            record.write_best(self._folder, self._with(best.candidate, best.microbatch_tokens) if best else None)
