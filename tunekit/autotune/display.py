"""Shows a search: a live table on a terminal, and a line for each trial anywhere else."""

import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tunekit import world
from tunekit.autotune.rules import Trial
from tunekit.autotune.space import Candidate
from tunekit.plan import DEGREES
from tunekit.terminal import console, gigabytes, printable


def layout(candidate: Candidate) -> str:
    parts = [f"{name}={degree}" for name, degree in zip(DEGREES, candidate.layout, strict=True) if degree > 1]
    return " ".join(parts + [f"stage={candidate.shard_stage}"] * (candidate.shard > 1)) or "one device"


def describe(candidate: Candidate) -> str:
    return f"{layout(candidate)}, micro_batch_size={candidate.micro_batch_size}, recompute={candidate.recompute}"


def result(trial: Trial, metric: str) -> str:
    if trial.outcome != "ok":
        return f"{trial.outcome}: {printable(textwrap.shorten(trial.cause, 300, placeholder=' ...'))}"
    return f"{printable(metric)} {_number(trial.metrics[metric])}, peak {gigabytes(trial.metrics['peak_memory_bytes'])}"


def table(trials: Sequence[Trial], metric: str) -> Table:
    rows = Table("trial", "layout", "rows", "recompute", printable(metric), "peak", box=None, pad_edge=False)
    for trial in trials:
        score = _number(trial.metrics[metric]) if trial.outcome == "ok" else trial.outcome
        peak = trial.metrics.get("peak_memory_bytes")
        each = trial.candidate
        cells = trial.number, layout(each), each.micro_batch_size, each.recompute, score, peak and gigabytes(peak)
        rows.add_row(*(str(cell or "") for cell in cells))
    return rows


@contextmanager
def running(number: int, candidate: Candidate, trials: Sequence[Trial], metric: str) -> Iterator[None]:
    """`trials` are those so far, best first."""
    if not console.is_terminal or not world.is_leader():
        yield
        return
    started = time.monotonic()

    def view() -> RenderableType:
        status = Text(f"Trial {number}: {describe(candidate)}, {time.monotonic() - started:.0f} s", style="cyan")
        return Group(table(trials[: max(1, console.height - 4)], metric), status) if trials else status

    with Live(get_renderable=view, console=console, refresh_per_second=1, transient=True):
        yield


def show_trial(trial: Trial, metric: str) -> None:
    if trial.outcome != "ok" or not console.is_terminal:  # the table has no room for a cause
        console.print(f"Trial {trial.number}: {describe(trial.candidate)}: {result(trial, metric)}")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
