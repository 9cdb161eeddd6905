"""The dataset component: rows of any known shape, from any source, tokenised once."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from tunekit.batch import Example
from tunekit.data.cache import TokenCache, cached
from tunekit.data.columns import Column
from tunekit.data.examples import Examples
from tunekit.data.findings import Findings
from tunekit.data.prepare import Preparation, Rules
from tunekit.data.sources import Source, open_source
from tunekit.data.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.terminal import error_console, note


def chat_dataset(
    tokenizer: ChatTokenizer,
    *,
    source: str | None = None,
    data_files: str | Path | list[str] | dict[str, str | list[str]] | None = None,
    split: str = "train",
    name: str | None = None,
    data_dir: str | None = None,
    revision: str | None = None,
    field: str | None = None,
    delimiter: str | None = None,
    sample_by: Literal["line", "paragraph", "document"] = "line",
    column_map: dict[Column, str] | None = None,
    conversation_column: str | None = None,
    conversation_style: Literal["sharegpt", "openai"] | None = None,
    train_on_input: bool = False,
    last_reply_only: bool = False,
    new_system_prompt: str | None = None,
    group_column: str | None = None,
    skip_bad_rows: bool = False,
    packed: bool = False,
) -> Examples:
    """Chats, prompts with replies, or plain text. docs/data.md describes the arguments.

    Nothing is read before the first use. Both values of `conversation_style` are recognised without it.
    """
    if packed:
        note("dataset.packed changes nothing: no batch is ever padded, and a step counts rows, not packs.")
    columns = dict(column_map or {})
    if conversation_column and not columns.keys() & {"messages", "prompt", "instruction", "text"}:
        columns["messages"] = conversation_column
    rules = Rules(
        column_map=columns,
        train_on_input=train_on_input,
        last_reply_only=last_reply_only,
        new_system_prompt=new_system_prompt,
        group_column=group_column,
        skip_bad_rows=skip_bad_rows,
    )
    files = str(data_files) if isinstance(data_files, Path) else data_files
    opener = partial(
        open_source,
        source,
        files,
        split=split,
        name=name,
        data_dir=data_dir,
        revision=revision,
        field=field,
        delimiter=delimiter,
        sample_by=sample_by,
    )
    return ChatDataset(opener, str(files or source), tokenizer, rules)


class ChatDataset(Examples):
    def __init__(self, opener: Callable[[], Source], name: str, tokenizer: ChatTokenizer, rules: Rules) -> None:
        self._open, self._name, self._tokenizer, self._rules = opener, name, tokenizer, rules

    @property
    def entries(self) -> np.ndarray:
        return self._cache.entries

    @property
    def findings(self) -> Findings:
        return self._cache.findings

    def place(self, number: int) -> tuple[str, int]:
        entry = self.entries[number]
        return self.findings.origins[entry["origin"]], int(entry["number"])

    def example(self, number: int) -> Example:
        return self._cache.example(number)

    @cached_property
    def _cache(self) -> TokenCache:
        source = self._open()
        # The name is part of the key because the findings quote it.
        parts = [source.digest(), self._name, self._tokenizer.digest(), self._rules, version("tunekit")]
        return cached(hashlib.sha256(repr(parts).encode()).hexdigest(), partial(self._prepare, source))

    def _prepare(self, source: Source, findings: Findings) -> Iterator[tuple[Example, tuple[int, ...]]]:
        columns = "Tokenising", BarColumn(), "{task.completed:,.0f} rows", TimeElapsedColumn()
        with Progress(*columns, console=error_console, transient=True, disable=not error_console.is_terminal) as bar:
            records = bar.track(source.records())
            yield from Preparation(self._tokenizer, self._rules, findings).run(records)
        if findings.rows_read == findings.count("dropped"):
            reasons = " ".join(findings.warnings()) or "It has no rows."
            raise UserError(f"Nothing is left to train on in {self._name}. {reasons}")
        error_console.print(f"Tokenised {findings.rows_read:,} rows.")
