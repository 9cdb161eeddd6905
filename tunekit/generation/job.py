"""What the `generate` recipe runs: one prompt, or a file of them."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from tunekit.data.chats.columns import Column, read_columns
from tunekit.data.chats.messages import read_tools, read_turns
from tunekit.data.sources import Record, open_source
from tunekit.disk import user_path, writing
from tunekit.errors import UserError
from tunekit.generation.generator import Generator
from tunekit.generation.sampling import Sampling
from tunekit.terminal import console, printable

_CHATS, _TEXTS = ("messages", "conversations"), ("prompt", "instruction", "input", "text")


class Answers:
    """Prints the reply to `prompt`, or writes each row of `prompts_file` as a JSON line with `reply` and `stopped`."""

    def __init__(
        self,
        load: Callable[[], Generator],
        sampling: Sampling,
        *,
        prompt: str | None = None,
        prompts_file: str | None = None,
        output_file: str | None = None,
        column_map: Mapping[Column, str] | None = None,
        batch_size: int = 16,
    ) -> None:
        if (prompt is None) == (prompts_file is None):
            raise UserError("Set either prompt or prompts_file.")
        if not isinstance(column_map, Mapping | None):
            raise UserError(f"column_map cannot be {column_map!r}. Write it as in column_map='{{prompt: COLUMN}}'.")
        self._load, self._sampling, self._batch_size = load, sampling, batch_size
        self._prompt, self._prompts_file, self._column_map = prompt, prompts_file, column_map or {}
        self._output = None if output_file is None else user_path(str(output_file))

    def run(self) -> None:
        self._refuse_to_overwrite()
        if self._prompts_file is None:
            records = [Record("the config", "prompt", 1, {"prompt": self._prompt})]
        else:
            records = list(open_source(data_files=self._prompts_file).records())
        generator = self._load()
        prompts = [_encode(generator, record, self._column_map) for record in records]  # faults show before any reply
        replies = generator.continue_ids(prompts, self._sampling, self._batch_size)
        if self._prompts_file is None and self._output is None:
            console.print(printable(next(replies).text))
            return
        # Replies come slowly, so those of an interrupted job are worth keeping, under a name that says what they are.
        unfinished = self._output and self._output.with_name(f"{self._output.name}.unfinished")
        with (
            writing(self._output or "the replies"),
            unfinished.open("w", encoding="utf-8") if unfinished else nullcontext(sys.stdout) as file,
        ):
            for record, reply in zip(records, replies, strict=True):
                line = record.row | {"reply": reply.text, "stopped": reply.stopped}
                print(json.dumps(line, ensure_ascii=False), file=file, flush=True)
        if self._output and unfinished:
            self._refuse_to_overwrite(f" The replies are in {unfinished}.")
            unfinished.rename(self._output)
            console.print(f"Wrote {len(records):,} replies to {self._output}")

    def _refuse_to_overwrite(self, advice: str = " Name a new file.") -> None:
        if self._output and self._output.exists():
            raise UserError(f"output_file {self._output} exists, and tunekit never overwrites it.{advice}")


def _encode(generator: Generator, record: Record, column_map: Mapping[Column, str]) -> list[int]:
    try:
        if record.problem:
            raise UserError(record.problem)
        columns = read_columns(record.row, column_map, (*_CHATS, *_TEXTS, "system", "tools"))
        row = {name: value for name, value in columns.items() if value not in (None, "")}
        return generator.encode(_prompt_of(row), read_tools(row.get("tools")))
    except UserError as error:
        raise UserError(f"{record.place}: {error}") from error


def _prompt_of(row: dict[str, Any]) -> Any:
    """A training row works as a prompt: its last reply is left out."""
    column = next((name for name in (*_CHATS, *_TEXTS) if name in row), None)
    if column is None:
        raise UserError(f"the row has none of {', '.join(_CHATS + _TEXTS)}. Set column_map='{{prompt: COLUMN}}'.")
    prompt = row[column]
    if column in _CHATS or isinstance(prompt, list):
        turns = read_turns(prompt, column)
        prompt = [turn.message for turn in (turns[:-1] if turns and turns[-1].is_reply else turns)]
    else:
        prompt = f"{prompt}\n\n{row['input']}" if column == "instruction" and "input" in row else str(prompt)
    if "system" in row:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return [{"role": "system", "content": row["system"]}, *(each for each in messages if each["role"] != "system")]
    return prompt
