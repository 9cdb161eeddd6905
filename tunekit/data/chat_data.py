"""The dataset component: rows of any known shape, from any source, tokenised once."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Gt

from tunekit.data.columns import Column
from tunekit.data.examples import Examples
from tunekit.data.prepare import Preparation, Rules
from tunekit.data.sources import open_source
from tunekit.data.tokenised import TokenisedRows
from tunekit.data.tokenizer import ChatTokenizer
from tunekit.terminal import note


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
    max_prompt_tokens: Annotated[int, Gt(0)] | None = None,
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
        max_prompt_tokens=max_prompt_tokens,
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
    return TokenisedRows(opener, str(files or source), tokenizer, rules, Preparation)
