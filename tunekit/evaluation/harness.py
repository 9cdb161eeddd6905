"""Runs tasks of EleutherAI's lm-evaluation-harness, which is imported only here and only when used."""

import importlib.util
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import xxhash
import yaml
from annotated_types import Ge

from tunekit.batch import Example
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.disk import user_path
from tunekit.errors import Missing, UserError, suggest
from tunekit.evaluation.evaluator import Count, Evaluator, Label
from tunekit.evaluation.offline import offline_unless_the_hub_answers
from tunekit.evaluation.scoring import continuation
from tunekit.history import EVAL_PREFIX
from tunekit.models.spec import ModelSpec
from tunekit.parallel.runner import Runner
from tunekit.text import read_text

_TRIED_ROWS = 16
_UNSUPPORTED = {"UNSAFE_CODE": "runs code that the model writes", "MULTIMODAL": "needs images or sound"}
SEED = 1234  # the harness's own, for NumPy and for few-shot examples


class LMEval(Evaluator):
    """`tasks` are the harness's names of tasks, groups or tags, or YAML files in its format.

    The other arguments mean what they do in the harness. It needs the lm-eval extra.
    """

    def __init__(
        self,
        *,
        tasks: str | list[str],
        label: Label = "lm_eval",
        num_fewshot: Annotated[int, Ge(0)] | None = None,
        limit: Count | None = None,
        apply_chat_template: bool = False,
        include_path: str | Path | None = None,
    ) -> None:
        self._tasks = tasks if isinstance(tasks, list) else [tasks]
        if not self._tasks:
            raise UserError(f"The evaluator {label} has no tasks. List some under its `tasks`.")
        self.names = [f"{EVAL_PREFIX}{label}/{task}" for task in self._tasks]
        self._label, self._shots, self._limit = label, num_fewshot, limit
        self._folders = [] if include_path is None else [user_path(include_path)]
        self._prompting = {"apply_chat_template": apply_chat_template, "fewshot_as_multiturn": apply_chat_template}

    def missing(self) -> list[str]:
        if importlib.util.find_spec("lm_eval") is None:
            return [f"{self._label}: lm-eval is not installed; `pip install 'tunekit[lm-eval]'` adds it"]
        return self._loaded[1]

    def prepare(self, tokenizer: ChatTokenizer, spec: ModelSpec) -> str:
        from tunekit.evaluation.harness_model import HarnessModel

        self._model, self._sample = HarnessModel(tokenizer, spec.context, SEED), []
        digest = xxhash.xxh3_128(str(self._limit).encode())
        for name, task in self._loaded[0]["tasks"].items():
            for cause in (cause for flag, cause in _UNSUPPORTED.items() if getattr(task, flag, False)):
                raise UserError(f"The lm-eval task {name} {cause}, which tunekit does not support. Remove it.")
            try:  # a fault in a prompt must not wait to end the run hours later
                with self._seeded():
                    task.build_all_requests(
                        limit=min(self._limit or _TRIED_ROWS, _TRIED_ROWS),
                        chat_template=self._model.apply_chat_template,
                        **self._prompting,
                    )
            except Exception as error:  # a task's own templates and functions can raise anything
                raise UserError(f"The prompts of the lm-eval task {name} cannot be built: {error}") from error
            texts = ["".join(part for part in each.args if isinstance(part, str)) for each in task.instances]
            digest.update(repr((name, len(task.eval_docs), texts)).encode())
            sequences = (continuation([0], self._model.tok_encode(text), spec.context) for text in texts[:_TRIED_ROWS])
            self._sample += [Example([each]) for each in sequences]
        return digest.hexdigest()

    def sample(self) -> list[Example]:
        return self._sample

    def measure(self, runner: Runner) -> dict[str, float]:
        from lm_eval.evaluator import evaluate

        self._model.runner = runner
        with self._seeded():
            found = evaluate(
                lm=self._model,
                task_dict=self._loaded[0],
                limit=self._limit,
                bootstrap_iters=0,
                log_samples=False,
                **self._prompting,
            )
        return {
            f"{EVAL_PREFIX}{self._label}/{task}/{metric.removesuffix(',none')}": float(value)
            for task, metrics in found["results"].items()
            for metric, value in metrics.items()
            if "," in metric and isinstance(value, Real)  # a metric's name ends in its filter's
        }

    @cached_property
    def _loaded(self) -> tuple[dict[str, Any], list[str]]:
        """The harness's tasks and groups, and a line for each that could not be loaded."""
        from lm_eval.tasks import TaskManager

        files = {each: user_path(each) for each in self._tasks if each.endswith((".yaml", ".yml"))}
        # A group's file loads only by its name, and may name the tasks beside it.
        groups = {each: name for each, path in files.items() if (name := _group_in(path))}
        # Listing the harness's own tasks takes seconds, so that is done only if one may be named.
        named = bool(groups) or files.keys() != {*self._tasks}
        folders = [*self._folders, *(files[each].parent for each in groups)]
        manager, lines = TaskManager(include_path=folders, include_defaults=named), []
        loaded: dict[str, Any] = {"tasks": {}, "groups": {}}
        for each in self._tasks:
            try:
                for kind, found in self._load(manager, each, each in files, groups.get(each)).items():
                    loaded.setdefault(kind, {}).update(found)
            except Missing as error:
                lines.append(f"{self._label}: {error}")
        for task in loaded["tasks"].values():
            own = task.get_config("num_fewshot")  # a task that sets 0 has no examples to draw from
            task.set_config(key="num_fewshot", value=own or 0 if self._shots is None or own == 0 else self._shots)
        return loaded, lines

    def _load(self, manager: Any, task: str, is_file: bool, group: str | None) -> dict[str, Any]:
        if is_file and not user_path(task).is_file():
            raise Missing(f"no task file {task}")
        if not is_file and task not in manager.all_tasks:
            advice = suggest(task, manager.all_tasks, "`lm-eval ls tasks` lists them.")
            raise UserError(f"lm-eval has no task '{task}'. {advice}")
        try:
            with _harness_seeds(), nullcontext() if is_file else offline_unless_the_hub_answers():
                return dict(manager.load([group or (str(user_path(task)) if is_file else task)]))
        except Exception as error:  # it passes on whatever `datasets` and a task's own code raise
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
            if is_file and not isinstance(error, OSError):
                raise UserError(f"lm-eval cannot load {task} ({cause}). Correct that file.") from error
            raise Missing(f"cannot load the data of {task} ({cause})") from error

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Every process, and every evaluation, draws the same examples."""
        for task in self._loaded[0]["tasks"].values():
            task.set_fewshot_seed(seed=SEED)
        with _harness_seeds():
            yield


def _group_in(path: Path) -> str | None:
    with suppress(UserError, yaml.YAMLError, AttributeError):  # loading the task reports these
        return yaml.load(read_text(path), yaml.BaseLoader).get("group")  # that loader passes over `!function`
    return None


@contextmanager
def _harness_seeds() -> Iterator[None]:
    """Some tasks shuffle with the global generators, which the run's own hooks may use too."""
    plain, of_numpy = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(SEED)
    try:
        yield
    finally:
        random.setstate(plain)
        np.random.set_state(of_numpy)
