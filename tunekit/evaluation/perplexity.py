"""Cross-entropy and perplexity on token files."""

import math
from typing import Annotated

import numpy as np
from annotated_types import Gt

from tunekit.batch import Example
from tunekit.data.datasets.token_chunks import Headerless, Paths, TokenFiles, missing_files
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.evaluation.evaluator import Count, Evaluator, Label, most_rows
from tunekit.evaluation.scoring import scored
from tunekit.history import EVAL_PREFIX
from tunekit.models.spec import ModelSpec
from tunekit.parallel.runner import Runner

_SAMPLED = 16


class Perplexity(Evaluator):
    """The mean over every prediction in the files' chunks. `paths` and `dtype` are as in `tunekit.data.token_files`.

    Only the first `batch_size` x `max_batches` chunks count, and with `drop_last` only whole batches.
    """

    def __init__(
        self,
        *,
        label: Label,
        paths: Paths,
        sequence_length: Annotated[int, Gt(1)] | None = None,
        dtype: Headerless = None,
        batch_size: Count = 8,
        max_batches: Count | None = None,
        drop_last: bool = False,
    ) -> None:
        if not paths:
            raise UserError(f"The evaluator {label} has no token files. List some under its `paths`.")
        self.names = [f"{EVAL_PREFIX}{label}/CrossEntropyLoss", f"{EVAL_PREFIX}{label}/Perplexity"]
        self._label, self._paths, self._length, self._dtype = label, paths, sequence_length, dtype
        self._batch_size, self._most, self._drop_last = batch_size, most_rows(batch_size, max_batches), drop_last

    def missing(self) -> list[str]:
        return [f"{self._label}: no token file {path}" for path in missing_files(self._paths)]

    def prepare(self, tokenizer: ChatTokenizer, spec: ModelSpec) -> str:
        length = self._length or tokenizer.max_seq_len or spec.context
        self._chunks = TokenFiles(self._paths, length, self._dtype, min(tokenizer.vocabulary.size, spec.vocab_size))
        count = len(self._chunks)
        if self._drop_last:  # the batch shrinks to fit a small set
            count -= count % min(self._batch_size, count)
        self._numbers = range(count)[: self._most]
        for number in self._numbers:  # an id outside the vocabulary must not wait to end the run hours later
            self._chunks.example(number)
        return f"{len(self._numbers)} {self._chunks.fingerprint()}"

    def sample(self) -> list[Example]:
        return [self._chunks.example(number) for number in self._numbers[:_SAMPLED]]

    def measure(self, runner: Runner) -> dict[str, float]:
        chunks = scored(runner, map(self._chunks.example, self._numbers))
        loss = -math.fsum(sums[0] / chunk.target_count for chunk, sums in chunks) / len(self._numbers)
        with np.errstate(over="ignore"):  # a diverged model's is infinite
            return dict(zip(self.names, (loss, float(np.exp(loss))), strict=True))
