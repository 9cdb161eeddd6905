"""The training loop."""

import math
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tunekit import world
from tunekit.batch import Example
from tunekit.checkpoint import HFCheckpointer
from tunekit.checkpoint.huggingface import EMBEDDING
from tunekit.checkpoint.state import read_state
from tunekit.data import Loader
from tunekit.data.examples.index import as_examples
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import Suspended, UserError
from tunekit.losses import Objective
from tunekit.ops.backend import dtype_name
from tunekit.parallel import Engine
from tunekit.terminal import console, warn
from tunekit.training import resume
from tunekit.training.folder import RunFolder
from tunekit.training.hook import Metrics, as_hooks, call
from tunekit.training.identity import refuse_disagreement
from tunekit.training.rehearsal import Rehearsal, compiling, rehearse

MAX_SKIPPED_STEPS = 3  # in a row
_QUANTISING_BYTES = 40  # of temporaries, for each value of the weight whose 8-bit state is being updated uncompiled


class Trainer:
    """Describes a run; `run()` does it. docs/extending.md lists what hooks may use.

    `optimizer` is called with the parameters, and `schedule` with the optimizer and `num_training_steps`.
    """

    optimizer: Optimizer
    scheduler: LRScheduler | None

    def __init__(
        self,
        *,
        engine: Engine,
        checkpointer: HFCheckpointer,
        tokenizer: ChatTokenizer,
        data: Loader,
        objective: Objective,
        optimizer: Callable[..., Optimizer],
        folder: RunFolder,
        validation: Sequence[Example] = (),
        schedule: Callable[..., LRScheduler | None] | None = None,
        clip_grad_norm: float | None = None,
        weight_decay_on: Literal["all", "linear"] = "all",
        dry_run: bool = False,
        seed: int = 0,
        hooks: Iterable[Any] = (),
    ) -> None:
        if not isinstance(objective, Objective):
            raise UserError(f"The loss must inherit from tunekit.losses.Objective; {type(objective)} does not.")
        self.engine, self.model, self.checkpointer, self.tokenizer = engine, engine.model, checkpointer, tokenizer
        self.data, self.validation, self.objective, self.folder = data, as_examples(validation), objective, folder
        engine.serve(objective, checkpointer)
        self.hooks = as_hooks(hooks)
        self.step = self.skipped = 0
        self.best_step: int | None = None
        self.stopping = self.resumed = False
        self.metrics: Metrics = {"step": 0}
        self.findings: dict[str, Any] = {}  # what hooks find out for the report
        self._make_optimizer, self._make_schedule = optimizer, schedule
        self._clip, self.seed = clip_grad_norm, seed
        self._decays_all, self._dry_run = weight_decay_on == "all", dry_run
        self._upcoming: list[Example] = []
        self._suspended = False
        self._exit_status: int | None = None

    @property
    def total_steps(self) -> int:
        return len(self.data)

    @property
    def results(self) -> Path:
        """The folder that gets adapter/ and model/."""
        return self.checkpointer.output_dir or self.folder.path

    @property
    def is_last_step(self) -> bool:
        return self.stopping or self.step == self.total_steps

    def stop(self) -> None:
        """End the run after this step, and save as usual."""
        self.stopping = True

    def suspend(self, exit_status: int | None = None) -> None:
        """Leave the run unfinished after this step. With a status, the process then exits."""
        self._suspended, self._exit_status = True, exit_status

    def run(self) -> None:
        with ExitStack() as closing:
            closing.callback(lambda: self.engine.placement.close())
            closing.callback(self.folder.close)
            for hook in reversed(self.hooks):
                closing.callback(call, [hook], "close")
            checkpoint = self._prepare()
            if self._dry_run:
                console.print("The dry run has built the model and its optimizer. Nothing is trained or saved.")
                return
            self._start(checkpoint)
            while not self.is_last_step and not self._suspended:
                self.step += 1
                self.metrics = self._train_on_step()
                call(self.hooks, "on_step", self, self.metrics)
                self._agree()
                if self.skipped >= min(MAX_SKIPPED_STEPS, self.total_steps):
                    raise UserError(
                        f"The loss or its gradient was not finite for {self.skipped} step(s) in a row. "
                        "Lower optimizer.lr, set clip_grad_norm, or try dtype=fp32."
                    )
            if not self._suspended:
                call(self.hooks, "on_end", self)
        if self._exit_status is not None:
            raise Suspended(self._exit_status)

    def choose_plan(self, earlier: Mapping[str, Any] | None = None) -> None:
        state_bytes: float = self.rehearsal.state_bytes
        if self.rehearsal.quantises and not self._compiles_updates:
            sizes = [each.numel() for each in self.model.parameters() if each.requires_grad]
            state_bytes += _QUANTISING_BYTES * max(sizes) / sum(sizes)
        self.engine.choose_plan(self.data, state_bytes, elementwise=self.rehearsal.elementwise, earlier=earlier)

    @property
    def _compiles_updates(self) -> bool:
        on_gpu = self.engine.backend.device.type == "cuda" and not self.engine.placement.layout.offload
        return on_gpu or self.engine.backend.compile

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return rehearse(self._make_optimizer, self._schedule, self.engine.backend.device)

    def _prepare(self) -> Path | None:
        """Returns the checkpoint that the run goes on from."""
        self.engine.check_devices()
        if world.is_leader():
            self.folder.open(self.checkpointer.source)
        if checkpoint := world.gathered(resume.find_checkpoint(self) if world.is_leader() else None)[0]:
            self.resumed, self.checkpointer.first_adapter = True, None  # the checkpoint replaces that adapter
        earlier = resume.earlier_plan(self, checkpoint) if checkpoint else None
        self.engine.keep_dtype(read_state(checkpoint, "settings")["settings"].get("dtype") if checkpoint else None)
        self.choose_plan(earlier)
        if self.engine.chosen.split:
            self.folder.refuse_unless_shared()
        call(self.hooks, "check", self)
        world.gathered(None)  # no process loads weights before all have passed their checks
        self.engine.load(self.checkpointer, self.seed)
        refuse_disagreement(self)
        self.optimizer = self._make_optimizer(self._parameters() if self._decays_all else self._decay_groups())
        self.scheduler = self._schedule(self.optimizer)
        if checkpoint:
            resume.restore(self, checkpoint)
        return checkpoint

    def _start(self, checkpoint: Path | None) -> None:
        if world.is_leader():
            resume.clear_the_way(self, checkpoint)
            if self.folder.settings.get("dtype") == "auto":  # its result must open as it was trained, on any device
                self.folder.settings["dtype"] = dtype_name(self.engine.backend.weights)
            self.folder.record_settings()
        self._reseed()
        call(self.hooks, "on_start", self)
        self._agree()

    def _agree(self) -> None:
        """Where a hook in any process has ended the run, it ends in all."""
        stops, suspensions, statuses, bests = zip(
            *world.gathered((self.stopping, self._suspended, self._exit_status, self.best_step)), strict=True
        )
        self.stopping, self._suspended, self.best_step = any(stops), any(suspensions), bests[0]
        self._exit_status = next((each for each in statuses if each is not None), None)

    def _train_on_step(self) -> Metrics:
        started = time.perf_counter()
        self._reseed()
        examples = self._upcoming or self.data[self.step - 1]
        self.model.train()
        count = self.objective.count(examples) or 1
        sums, grad_norm, norm, computed = self.engine.train_step(examples, self.objective, count, self._look_ahead)
        metrics: Metrics = {
            "step": self.step,
            **sums,
            "lr": float(self.optimizer.param_groups[0]["lr"]),
            "grad_norm": grad_norm,
            "tokens": sum(example.token_count for example in examples),
            "supervised_tokens": sum(example.target_count for example in examples),
            "computed_tokens": computed,
        }
        if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
            self.skipped = 0
            if self._clip is not None:
                torch.nn.utils.clip_grads_with_norm_(self._parameters(), self._clip, norm)
            with compiling(self._compiles_updates):
                self.optimizer.step()
        else:
            self.skipped += 1
            metrics["skipped"] = True
            if world.is_leader():
                warn(f"Step {self.step} is skipped: loss {metrics['loss']:.4g}, gradient norm {grad_norm:.4g}.")
        if self.scheduler:
            self.scheduler.step()
        return metrics | {"seconds": time.perf_counter() - started}

    def _look_ahead(self) -> None:
        if self.step < self.total_steps:
            self._upcoming = self.data[self.step]
            self.engine.prepare(self._upcoming)

    def _reseed(self) -> None:
        """A step's draws depend on nothing that came before it, so a resumed run repeats them."""
        rank = world.rank() // self.engine.chosen.tensor  # tensor peers compute the same rows, and draw alike
        entropy = [self.seed, self.step, *([rank] if rank else [])]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        for generator in (random.seed, np.random.seed, torch.manual_seed):
            generator(seed)

    def _parameters(self) -> list[torch.nn.Parameter]:
        return list(self.engine.placement.trained.values())

    def _decay_groups(self) -> list[dict[str, Any]]:
        """Biases, norms and the embedding do not decay, and so neither does a head that is tied to it."""
        trained = self.engine.placement.trained
        linear = {name for name, each in trained.items() if each.ndim == 2 and name != EMBEDDING}
        return [
            {"params": [each for name, each in trained.items() if name in linear]},
            {"params": [each for name, each in trained.items() if name not in linear], "weight_decay": 0.0},
        ]

    def _schedule(self, optimizer: Optimizer) -> LRScheduler | None:
        return self._make_schedule(optimizer, num_training_steps=self.total_steps) if self._make_schedule else None
