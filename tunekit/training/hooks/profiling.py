"""Hooks that measure where memory and time go."""

from collections import deque
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Gt
from torch import profiler

from tunekit import world
from tunekit.disk import user_path
from tunekit.errors import UserError
from tunekit.history import Metrics
from tunekit.ops.device_memory import peak_memory
from tunekit.terminal import note
from tunekit.training.hooks.base import Hook
from tunekit.training.trainer import Trainer


class Measure(Hook):
    """Adds to each step's metrics the fullest process's peak memory, and the speed over `speed_window` steps."""

    in_trials = False

    def __init__(self, *, log_peak_memory_stats: bool = True, speed_window: int | None = None) -> None:
        self._memory = log_peak_memory_stats
        self._recent: deque[tuple[int, float]] = deque(maxlen=speed_window or 0)

    def step_flags(self, trainer: Trainer) -> dict[str, float]:
        return {"peak_memory_bytes": peak_memory(trainer.plan.backend.device)} if self._memory else {}

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._memory:
            metrics["peak_memory_bytes"] = max(
                int(trainer.flags.get("peak_memory_bytes", 0)), peak_memory(trainer.plan.backend.device)
            )
        self._recent.append((metrics["tokens"], metrics["seconds"]))
        if self._recent:
            tokens, seconds = map(sum, zip(*self._recent, strict=True))
            metrics["tokens_per_second_per_device"] = tokens / seconds / world.size()
            metrics["steps_per_second"] = len(self._recent) / seconds


class Profiler(Hook):
    """The torch profiler. Each cycle waits, warms up and records, counted in optimizer steps; 0 cycles is no limit.

    Traces go to `output_dir`, by default `profiling_outputs/` in the run's folder.
    """

    leader_only = True

    def __init__(
        self,
        *,
        enabled: bool = True,
        output_dir: str | Path | None = None,
        cpu: bool = True,
        cuda: bool = True,
        profile_memory: bool = False,
        with_stack: bool = False,
        record_shapes: bool = True,
        with_flops: bool = False,
        wait_steps: Annotated[int, Ge(0)] = 1,
        warmup_steps: Annotated[int, Ge(0)] = 1,
        active_steps: Annotated[int, Gt(0)] = 1,
        num_cycles: Annotated[int, Ge(0)] = 1,
    ) -> None:
        self._enabled, self._output_dir = enabled, output_dir
        self._activities = {profiler.ProfilerActivity.CPU: cpu, profiler.ProfilerActivity.CUDA: cuda}
        self._details = {"profile_memory": profile_memory, "with_stack": with_stack}
        self._details |= {"record_shapes": record_shapes, "with_flops": with_flops}
        self._wait, self._warmup, self._active, self._cycles = wait_steps, warmup_steps, active_steps, num_cycles
        self._profile: profiler.profile | None = None

    def check(self, trainer: Trainer) -> None:
        self._activities[profiler.ProfilerActivity.CUDA] &= trainer.plan.backend.device.type == "cuda"
        if self._enabled and not any(self._activities.values()):
            raise UserError("The profiler would record nothing on this device. Set profiler.cpu=true.")

    def on_start(self, trainer: Trainer) -> None:
        if not self._enabled:
            return
        spare = max(0, trainer.total_steps - trainer.step - self._active)
        warmup = min(self._warmup, spare)
        wait = min(self._wait, spare - warmup)
        if (wait, warmup) != (self._wait, self._warmup):
            note("The run is shorter than the profiler's schedule, so it records the last steps.")
        folder = user_path(self._output_dir or trainer.folder.path / "profiling_outputs")
        folder.mkdir(parents=True, exist_ok=True)

        def write(profile: profiler.profile) -> None:
            profile.export_chrome_trace(str(path := folder / f"step_{trainer.step}.pt.trace.json"))
            note(f"The profiler wrote {path}, which Perfetto and chrome://tracing open.")

        self._profile = profiler.profile(
            activities=[activity for activity, wanted in self._activities.items() if wanted],
            schedule=profiler.schedule(wait=wait, warmup=warmup, active=self._active, repeat=self._cycles),
            on_trace_ready=write,
            **self._details,  # type: ignore[arg-type]
        )
        self._profile.start()

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.step == trainer.total_steps:
            self.close()
        elif self._profile is not None:
            self._profile.step()

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
            self._profile = None
