"""Shows how the run is going: a bar on a terminal, plain lines anywhere else."""

from collections import deque
from datetime import timedelta

from rich import progress

from tunekit.history import Metrics
from tunekit.terminal import console, gigabytes
from tunekit.training.hooks.base import Hook
from tunekit.training.hooks.log import is_due
from tunekit.training.trainer import Trainer

_RECENT_STEPS = 20


def _is_shown(name: str) -> bool:
    return name in ("loss", "reward_accuracy", "reward_margin") or name.startswith("val_")


class Progress(Hook):
    leader_only = True

    def __init__(self, *, every_n_steps: int = 1) -> None:
        self._interval = every_n_steps
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_STEPS)
        columns = progress.MofNCompleteColumn(), progress.BarColumn(20), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(*columns, console=console, refresh_per_second=2)

    def on_start(self, trainer: Trainer) -> None:
        if "val_loss" in trainer.metrics:
            console.print(f"step {trainer.step}/{trainer.total_steps}  val_loss {trainer.metrics['val_loss']:.4f}")
        if console.is_terminal:
            self._task = self._bar.add_task("", total=trainer.total_steps, completed=trainer.step)
            self._bar.start()

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self._recent.append((metrics["tokens"], metrics["seconds"]))
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round((trainer.total_steps - trainer.step) * seconds / len(self._recent)))
        parts = [f"{name} {metrics[name]:.4f}" for name in metrics if _is_shown(name)]
        parts += [f"{tokens / seconds:,.0f} tokens/s", f"{left} left"]
        if "peak_memory_bytes" in metrics:
            parts.append(f"peak {gigabytes(metrics['peak_memory_bytes'])}")
        status = "  ".join(parts)
        if console.is_terminal:
            self._bar.update(self._task, completed=trainer.step, description=status)
        if "val_loss" in metrics if console.is_terminal else is_due(metrics, self._interval, trainer.total_steps):
            console.print(f"step {trainer.step}/{trainer.total_steps}  {status}")

    def on_end(self, trainer: Trainer) -> None:
        self.close()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
