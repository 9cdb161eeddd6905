"""Zero-shot multiple choice: the likeliest choice is the model's answer."""

import json
import math
import tempfile
import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from tunekit.batch import Example
from tunekit.data.sources import Record
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.evaluation.evaluator import Evaluator
from tunekit.evaluation.scoring import continuation, scored
from tunekit.history import EVAL_PREFIX
from tunekit.models.spec import ModelSpec
from tunekit.parallel.runner import Runner

Metric = Literal["acc", "len_norm", "f1"]
_AT_A_TIME = 256
_IN_MEMORY = 1 << 24  # bytes of a task's tokens; more go to a temporary file


class Question(NamedTuple):
    contexts: list[str]  # one for each choice
    choices: list[str]  # without their leading space
    gold: int

    @classmethod
    def of(cls, context: str, choices: list[str], gold: int) -> "Question":
        return cls([context] * len(choices), choices, gold)


class ChoiceTask(Evaluator):
    """Tokenised once, so that later evaluations depend on no file or server."""

    def __init__(self, label: str, metric: Metric, most_rows: int | None) -> None:
        self.names = [f"{EVAL_PREFIX}downstream/{label}_{metric}"]
        self._label, self._metric, self._most = label, metric, most_rows

    @abstractmethod
    def _records(self) -> Iterable[Record]: ...

    @abstractmethod
    def _question(self, row: dict) -> Question: ...

    def questions(self) -> Iterator[Question]:
        for record in islice(self._records(), self._most):
            try:
                if record.problem:
                    raise UserError(record.problem)
                yield self._checked(self._question(record.row))
            except UserError as error:
                raise UserError(f"{record.place}: {error}") from error

    def prepare(self, tokenizer: ChatTokenizer, spec: ModelSpec) -> str:
        self._limit, self._lines = spec.context, tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._lines.close)
        questions, digest = self.questions(), xxhash.xxh3_128()
        while some := list(islice(questions, _AT_A_TIME)):
            texts = list({text for each in some for text in (*each.contexts, *map(_spaced, each.choices))})
            ids = {text: each.ids for text, each in zip(texts, tokenizer.vocabulary.encode(texts), strict=True)}
            if (largest := max(max(each, default=0) for each in ids.values())) >= spec.vocab_size:
                raise UserError(
                    f"The task {self._label} holds the token id {largest}, but the model has only {spec.vocab_size:,} "
                    "tokens. Check that the tokenizer is the model's own."
                )
            for contexts, choices, gold in some:
                pairs = [(ids[before], ids[_spaced(choice)]) for before, choice in zip(contexts, choices, strict=True)]
                line = f"{json.dumps([pairs, list(map(len, choices)), gold])}\n".encode()
                self._lines.write(line)
                digest.update(line)
        return digest.hexdigest()

    def examples(self) -> Iterator[Example]:
        """A question is one example, so its choices meet in one prefix tree, which holds their context once."""
        self._lines.seek(0)
        for pairs, characters, gold in map(json.loads, self._lines):
            sequences = [continuation(context, choice, self._limit) for context, choice in pairs]
            yield Example(sequences, {"characters": characters, "gold": gold})

    def sample(self) -> list[Example]:
        return list(islice(self.examples(), _AT_A_TIME))

    def measure(self, runner: Runner) -> dict[str, float]:
        counts: Counter[tuple[int, int]] = Counter()  # by the answer and the gold choice
        for example, scores in scored(runner, self.examples()):
            if np.isnan(scores).any():  # a diverged model would seem to pick its first choice
                return {self.names[0]: math.nan}
            merits = scores / example.row["characters"] if self._metric == "len_norm" else scores
            counts[int(merits.argmax()), example.row["gold"]] += 1
        right = sum(count for (answer, gold), count in counts.items() if answer == gold)
        if self._metric == "f1":  # the first choice is the positive one
            return {self.names[0]: 2 * counts[0, 0] / (2 * counts[0, 0] + counts.total() - right or 1)}
        return {self.names[0]: right / counts.total()}

    def _checked(self, question: Question) -> Question:
        contexts, choices, gold = question
        if len(choices) < 2:
            raise UserError(f"the question has {len(choices)} choice(s). Give it at least two.")
        if self._metric == "f1" and len(choices) > 2:
            raise UserError(f"the metric f1 is for two choices, and the question has {len(choices)}. Use acc.")
        if not 0 <= gold < len(choices):
            raise UserError(f"the gold answer is none of the {len(choices)} choices. Use rows that have their answers.")
        if not all(contexts) or not all(choices):
            raise UserError(f"{'a choice' if all(contexts) else 'the context'} is empty. Fill it in, or drop the row.")
        return question


def _spaced(choice: str) -> str:
    return f" {choice}"
