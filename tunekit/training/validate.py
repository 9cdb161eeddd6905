"""Measures the model on held-out examples: the loss, and metrics of generated replies."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from tunekit import world
from tunekit.batch import Example
from tunekit.errors import UserError, suggest
from tunekit.evaluation.metrics import metric_name
from tunekit.evaluation.replies import Questions, asked
from tunekit.evaluation.scoring import run_scored
from tunekit.generation.generator import Generator
from tunekit.losses import ChunkedCrossEntropy, Objective
from tunekit.modules.head import target_log_probs
from tunekit.parallel.planning import pass_cost
from tunekit.terminal import note, warn
from tunekit.training.hook import Hook, Metrics
from tunekit.training.trainer import Trainer

_EXAMPLES_AT_A_TIME = 256
_WORST_ROWS = 5
_STATE = ("best", "misses", "measured_at", "yardstick")
_REWARDS = "val_reward_accuracy", "val_reward_margin"
_SAMPLING_SHARE = 0.1  # of the run's time, roughly, for the report's samples
_SAMPLE_TOKENS = range(8, 257)


class Validate(Hook):
    """Adds `val_loss` and each of `metrics` before the first step, at intervals and after the last.

    It also picks the best step, stops early, and keeps samples for the report. defaults.yaml describes the arguments.
    """

    def __init__(
        self,
        metrics: Sequence[Any] = (),
        *,
        run_val_every_n_steps: int | None = None,
        metric_rows: int = 32,
        best_metric: str = "val_loss",
        early_stopping_patience: int | None = None,
        report_samples: int = 4,
    ) -> None:
        self._interval, self._metrics, self._metric_rows = run_val_every_n_steps, metrics, metric_rows
        self._patience, self._samples = early_stopping_patience, report_samples
        self._criterion = best_metric if best_metric.startswith("val_") else f"val_{best_metric}"
        self._signs = {"val_loss": -1} | {
            metric_name(m): 1 if getattr(m, "higher_is_better", True) else -1 for m in metrics
        }
        self._best: list[float] | None = None
        self._yardstick: list[Any] | None = None  # what `_best` was measured by
        self._misses = 0
        self._measured_at: int | None = None

    def check(self, trainer: Trainer) -> None:
        if unusable := [each for each in self._metrics if not callable(each)]:
            raise UserError(f"metrics: {type(unusable[0]).__name__} cannot be called with (reply, expected, row).")
        if len(self._signs) <= len(self._metrics):
            raise UserError("metrics: two have the same name. Give one a `name` attribute.")
        self._signs |= dict.fromkeys(_REWARDS if trainer.objective.paired else (), 1)
        if self._criterion not in self._signs:
            raise UserError(
                f"best_metric: nothing measures '{self._criterion}'. {suggest(self._criterion, self._signs)}"
            )
        if self._patience and not len(trainer.validation):
            raise UserError("early_stopping_patience needs validation rows. Set val_fraction or dataset_val.")
        if self._metrics and trainer.engine.chosen.sharded and trainer.engine.chosen.shard_stage == 3:
            note("`metrics` are slow at plan.shard_stage=3, which gathers the whole model for each generated token.")
        if self._metrics and not len(trainer.validation):
            note("There are no validation rows, so `metrics` are not measured.")

    def on_start(self, trainer: Trainer) -> None:
        count = max(self._samples, self._metric_rows if self._metrics else 0)
        self._questions = Questions(trainer.validation, trainer.tokenizer, count)
        yardstick = [self._criterion, self._metric_rows, trainer.validation.fingerprint()]
        if self._yardstick not in (None, yardstick):
            note("Validation has changed, so the search for the best checkpoint starts again.")
            self._best, self._misses, self._measured_at, trainer.best_step = None, 0, None, None
        self._yardstick = yardstick
        if trainer.step == 0 and len(trainer.validation):
            trainer.metrics |= self._measure(trainer, "before")

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        interval = self._interval or max(10, min(trainer.data.steps_per_epoch, math.ceil(trainer.total_steps / 5)))
        # An earlier hook may have stopped the run in one process only.
        if len(trainer.validation) and (trainer.step % interval == 0 or any(world.gathered(trainer.is_last_step))):
            metrics |= self._measure(trainer)
            if world.is_leader():
                self._judge(trainer, metrics)

    def on_end(self, trainer: Trainer) -> None:
        if not len(trainer.validation):
            return
        if self._measured_at != trainer.step:  # a later hook ended the run
            trainer.metrics |= self._measure(trainer)
        if not self._metrics:
            self._ask(trainer, "after")
        if not _scores_targets(trainer.objective):
            self._losses(trainer, ChunkedCrossEntropy())  # only for the worst rows

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in _STATE:
            setattr(self, f"_{name}", state[name])

    def _measure(self, trainer: Trainer, moment: str = "after") -> Metrics:
        self._measured_at = trainer.step
        measured = self._losses(trainer, trainer.objective)
        replies = self._ask(trainer, moment) if self._metrics or moment == "before" else []
        if self._metrics and replies:
            measured |= {name: fmean(reply["scores"][name] for reply in replies) for name in replies[0]["scores"]}
            measured["val_stopped"] = fmean(reply["stopped"] for reply in replies)
        return measured

    def _judge(self, trainer: Trainer, metrics: Metrics) -> None:
        # A coarse metric often ties, and then the loss decides.
        merit = [self._signs[self._criterion] * metrics.get(self._criterion, math.nan), -metrics["val_loss"]]
        if all(map(math.isfinite, merit)) and (self._best is None or merit > self._best):
            self._best, self._misses, trainer.best_step = merit, 0, trainer.step
            return
        self._misses += 1
        if self._patience and self._misses >= self._patience and not trainer.is_last_step:
            note(f"Stopping early: {self._criterion} has not improved since step {trainer.best_step or 0}.")
            trainer.stop()

    def _losses(self, trainer: Trainer, objective: Objective) -> Metrics:
        totals: dict[str, float] = {}
        count, by_row = 0.0, []
        with trainer.engine.evaluating():
            for start in range(0, len(trainer.validation), _EXAMPLES_AT_A_TIME):
                examples = trainer.validation[start : start + _EXAMPLES_AT_A_TIME]
                count += objective.count(examples)
                sums, scores = run_scored(trainer.engine, examples, objective)
                for name, value in sums.items():
                    totals[name] = totals.get(name, 0.0) + float(value)
                by_row += [_row_loss(each, own, objective) for each, own in zip(examples, scores, strict=True)]
        if _scores_targets(objective):
            worst = sorted(range(len(by_row)), key=by_row.__getitem__, reverse=True)[:_WORST_ROWS]
            trainer.findings["worst_rows"] = [_row(trainer, number) | {"loss": by_row[number]} for number in worst]
        return {f"val_{name}": total / (count or 1) for name, total in totals.items()}

    def _ask(self, trainer: Trainer, moment: str) -> list[dict[str, Any]]:
        engine, said = trainer.engine, None
        if not (world.is_leader() or engine.chosen.split):
            return []
        generator = Generator(
            trainer.model, engine.backend, trainer.tokenizer, _forward=engine.infer if engine.chosen.split else None
        )
        try:
            with engine.placement.computing():
                said = self._questions.ask(generator, None if self._metrics else _sample_limit(trainer))
            replies = self._questions.score(said, self._metrics) if world.is_leader() else []
        except Exception as error:
            # At first nothing is lost, and the traceback shows where. A split model cannot go on from half a pass.
            if (self._metrics and not trainer.step) or (engine.chosen.split and said is None):
                raise
            warn(f"Replies could not be generated and scored at step {trainer.step}: {error!r}. The run goes on.")
            return []
        rows = [_row(trainer, number) for number in self._questions.numbers[: self._samples]]
        trainer.findings[moment] = {
            "step": trainer.step,
            "asked": len(replies),
            "stopped": sum(reply["stopped"] for reply in replies),
            "samples": [row | reply for row, reply in zip(rows, replies, strict=False)],
        }
        return replies


def _scores_targets(objective: Objective) -> bool:
    """Whether its first score is the target's log-probability."""
    return objective.score is target_log_probs and objective.reference != "logits"


def _row_loss(example: Example, sums: np.ndarray, objective: Objective) -> float:
    """The cross-entropy of what the model should say."""
    wanted = example.sequences[: 1 if objective.paired else None]
    return -float(sums.reshape(len(sums), -1)[: len(wanted), 0].sum()) / (Example(wanted).target_count or 1)


def _row(trainer: Trainer, number: int) -> dict[str, str]:
    prompt, expected = map(trainer.tokenizer.vocabulary.decode, asked(trainer.validation, number, trainer.tokenizer))
    return {"place": "{} {}".format(*trainer.validation.place(number)), "prompt": prompt, "expected": expected}


def _sample_limit(trainer: Trainer) -> int:
    """Generating a token costs about what starting a micro-batch does, and samples are drawn twice."""
    run_tokens = trainer.data.dataset.entries["tokens"].mean() * trainer.data.global_batch_size * trainer.total_steps
    engine = trainer.engine
    affordable = (
        _SAMPLING_SHARE * run_tokens / (2 * pass_cost(engine.placement.outline, engine.backend, engine.chosen).of(0))
    )
    return min(max(int(affordable), _SAMPLE_TOKENS[0]), _SAMPLE_TOKENS[-1])
