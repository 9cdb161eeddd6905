"""What gpu.py has found so far. Each process appends to the one file, so that stopping it loses nothing finished."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from job import Job, read_lines

Record = dict[str, Any]  # one with an "error" is a failure
PAUSED = "the other tests are left to another process"  # in pytest's output, this tells a pause from a crash


class Run(NamedTuple):
    model: str
    method: str
    workload: str
    trainer: str
    round: int

    @property
    def name(self) -> str:
        return f"{self.model} {self.method} {self.workload} {self.trainer} round {self.round}"


@dataclass(frozen=True)
class Results:
    path: Path

    def read(self) -> dict[str, Record]:
        """The latest record of each name."""
        records = {}
        for line in self.path.read_text().splitlines() if self.path.exists() else []:
            with suppress(json.JSONDecodeError):  # its writer was stopped, and that work is done again
                record = json.loads(line)
                records[record.pop("name")] = record
        return records

    def add(self, name: str, **record: Any) -> None:
        with self.path.open("a") as file:
            file.write("\n" + json.dumps({"name": name, **record}))  # the newline first ends a line that was cut off

    def forget(self, unwanted: Callable[[str, Record], bool]) -> None:
        kept = [{"name": name, **record} for name, record in self.read().items() if not unwanted(name, record)]
        (new := self.path.with_suffix(".new")).write_text("\n".join(map(json.dumps, kept)))
        new.replace(self.path)


def add_measurement(job: Job, **more: Any) -> None:
    """Sums up what a StepLog wrote."""
    steps, tokens = read_lines(Path(job.output, "metrics.jsonl")), job.tokens_by_step()
    if [step["tokens"] for step in steps] != tokens:
        raise RuntimeError(f"The steps are not those of {job.dump}, so nothing can be compared.")
    Results(Path(job.settings["results"])).add(
        job.settings["name"],
        # The median leaves out a step that met a new shape and compiled for it.
        tokens_per_second=median(step["tokens"] / step["seconds"] for step in steps[job.untimed_steps :]),
        loss=steps[0]["loss"],
        grad_norm=steps[0]["grad_norm"],
        peak_memory_bytes=steps[-1].get("peak_memory_bytes"),
        steps=steps,
        **more,
    )
