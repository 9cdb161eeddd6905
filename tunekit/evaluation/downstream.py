"""A bundled multiple-choice task, from the hub or a local folder."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from tunekit.data.sources import Record, Source, open_source
from tunekit.data.sources.finding import FORMATS
from tunekit.data.sources.hub import HubDataset
from tunekit.disk import user_path
from tunekit.errors import Missing, UserError, suggest
from tunekit.evaluation.evaluator import Count, Label, most_rows
from tunekit.evaluation.offline import offline_unless_the_hub_answers
from tunekit.evaluation.questions import ChoiceTask, Question
from tunekit.evaluation.tasks import TASKS, Row, TaskName
from tunekit.terminal import quietly


class Downstream(ChoiceTask):
    """The task's validation split, zero-shot. Only the first `batch_size` x `max_batches` questions count.

    `source` is a file, or a folder with `<task>.jsonl` or the like, or OLMo's `hf_datasets`. None is the hub.
    """

    def __init__(
        self,
        *,
        task: TaskName,
        source: str | Path | None = None,
        label: Label | None = None,
        batch_size: Count = 8,
        max_batches: Count | None = None,
    ) -> None:
        if task not in TASKS:
            raise UserError(f"There is no bundled task '{task}'. {suggest(task, TASKS)}")
        self._name, self._task, self._place = task, TASKS[task], None if source is None else user_path(source)
        super().__init__(label or task, self._task.metric, most_rows(batch_size, max_batches))

    def missing(self) -> list[str]:
        try:
            self._records()
        except Missing as error:
            return [str(error)]
        return []

    def _records(self) -> Iterator[Record]:
        return self._source.records()

    def _question(self, row: Row) -> Question:
        try:
            question = self._task.question(row)
            if not isinstance(question.choices, list) or not all(
                isinstance(each, str) for each in (*question.contexts, *question.choices)
            ):
                raise TypeError("a context or a choice is not text")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"it has no column {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"this is not a row of {self._name}: {cause}. Give the columns that {self._task.repo} has, "
                "or use tunekit.evaluation.MultipleChoice for a task of your own."
            ) from error
        return question

    @cached_property
    def _source(self) -> Source:
        return self._from_hub() if self._place is None else self._from_disk(self._place)

    def _from_hub(self) -> Source:
        task = self._task
        source = HubDataset(task.repo, {"split": "validation", "name": task.config, "revision": task.revision})
        try:
            with quietly(), offline_unless_the_hub_answers():
                source.records()
        except UserError as error:
            cause = type(error.__cause__ or error).__name__
            raise Missing(
                f"{self._label}: cannot fetch {task.repo} from the hub ({cause}); `source` can name a local folder"
            ) from error
        return source

    def _from_disk(self, place: Path) -> Source:
        saved = place / self._task.folder / "validation"
        files = [path for path in (place, *(place / f"{self._name}{suffix}" for suffix in FORMATS)) if path.is_file()]
        if len(found := [*files, *[saved] * saved.is_dir()]) > 1:
            raise UserError(
                f"Both {found[0]} and {found[1]} could be {self._name}. Remove one, or name it as `source`."
            )
        if not found:
            raise Missing(f"{self._label}: no {place / self._name}.jsonl or the like, and no {saved}")
        return open_source(data_files=str(found[0]))
