"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tunekit.batch import Example
from tunekit.checkpoint import HFCheckpointer
from tunekit.data import Loader
from tunekit.errors import UserError
from tunekit.losses import Objective
from tunekit.modules.backend import absence
from tunekit.parallel import Engine
from tunekit.terminal import warn
from tunekit.training.folder import RunFolder
from tunekit.training.hook import Metrics, as_hooks, call

MAX_SKIPPED_STEPS = 3  # in a row


class Trainer:
    """Describes a run; `run()` does it.

    `optimizer` is called with the parameters, and `schedule` with the optimizer and `num_training_steps`.
    Hooks may read `model`, `optimizer`, `step`, `total_steps`, `metrics` and `folder`, and call `stop()`.
    """

    optimizer: Optimizer
    scheduler: LRScheduler | None

    def __init__(
        self,
        *,
        engine: Engine,
        checkpointer: HFCheckpointer,
        data: Loader,
        objective: Objective,
        optimizer: Callable[..., Optimizer],
        folder: RunFolder,
        schedule: Callable[..., LRScheduler | None] | None = None,
        clip_grad_norm: float | None = None,
        seed: int = 0,
        hooks: Iterable[Any] = (),
    ) -> None:
        if not isinstance(objective, Objective):
            raise UserError(f"The loss must inherit from tunekit.losses.Objective; {type(objective)} does not.")
        self.engine, self.checkpointer, self.data = engine, checkpointer, data
        self.model, self.objective, self.folder = engine.model, objective, folder
        self.hooks = as_hooks(hooks)
        self.step = 0
        self.metrics: Metrics = {"step": 0}
        self._make_optimizer, self._make_schedule = optimizer, schedule
        self._clip, self._seed = clip_grad_norm, seed
        self._stopping, self._skipped = False, 0

    @property
    def total_steps(self) -> int:
        return len(self.data)

    def stop(self) -> None:
        """End the run after this step, and save as usual."""
        self._stopping = True

    def run(self) -> None:
        try:
            self._start()
            started = time.perf_counter()
            for self.step, examples in enumerate(self.data, 1):  # noqa: B020
                self.metrics = self._train_on(examples) | {"seconds": time.perf_counter() - started}
                call(self.hooks, "on_step", self, self.metrics)
                if self._skipped >= min(MAX_SKIPPED_STEPS, self.total_steps):
                    raise UserError(
                        f"The loss or its gradient was not finite for {self._skipped} step(s) in a row. "
                        "Lower optimizer.lr, set clip_grad_norm, or try dtype=fp32."
                    )
                if self._stopping:
                    break
                started = time.perf_counter()
            call(self.hooks, "on_end", self)
        finally:
            call(self.hooks, "close")

    def rehearse(self) -> LRScheduler | None:
        """Try the optimizer and the schedule on a stand-in parameter, so that their faults show before loading."""
        device = self.engine.backend.device
        parameter = torch.nn.Parameter(torch.ones(2, 2, device="cpu" if absence(device) else device))
        parameter.grad = torch.ones_like(parameter)
        key = "optimizer"
        try:
            optimizer = self._make_optimizer([parameter])
            key = "lr_scheduler"
            scheduler = self._schedule(optimizer)
            key = "optimizer"
            optimizer.step()
            key = "lr_scheduler"
            if scheduler:
                scheduler.step()
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise UserError(f"The {key} cannot take a step: {error}. Check the settings under '{key}'.") from error
        return scheduler

    def _start(self) -> None:
        if reason := absence(self.engine.backend.device):
            raise UserError(reason)
        self.folder.check(self.checkpointer.source)
        self.rehearse()
        self.engine.choose_plan(self.data)
        call(self.hooks, "check", self)
        self.engine.load(self.checkpointer, self._seed)
        self.optimizer = self._make_optimizer(self._parameters())
        self.scheduler = self._schedule(self.optimizer)
        self.folder.create()
        torch.manual_seed(self._seed)
        call(self.hooks, "on_start", self)

    def _train_on(self, examples: Sequence[Example]) -> Metrics:
        self.model.train()
        sums, computed = self.engine.run(examples, self.objective, self.objective.count(examples) or 1)
        parameters = self._parameters()
        norm = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        metrics = {
            "step": self.step,
            **{name: float(value) for name, value in sums.items()},
            "lr": float(self.optimizer.param_groups[0]["lr"]),
            "grad_norm": float(norm),
            "tokens": sum(example.token_count for example in examples),
            "supervised_tokens": sum(example.target_count for example in examples),
            "computed_tokens": computed,
        }
        if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
            self._skipped = 0
            if self._clip is not None:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
            self.optimizer.step()
        else:
            self._skipped += 1
            metrics["skipped"] = True
            warn(f"Step {self.step} is skipped: loss {metrics['loss']:.4g}, gradient norm {metrics['grad_norm']:.4g}.")
        if self.scheduler:
            self.scheduler.step()
        return metrics

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [each for each in self.model.parameters() if each.requires_grad]

    def _schedule(self, optimizer: Optimizer) -> LRScheduler | None:
        return self._make_schedule(optimizer, num_training_steps=self.total_steps) if self._make_schedule else None
