"""Reads a preference row as two chats, the chosen and the rejected."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from tunekit.data.chats.columns import ColumnMap, read_columns
from tunekit.data.chats.messages import as_data, is_message, read_turns
from tunekit.data.chats.shapes import CHATS, SIDES, Conversation, completed, find_shape, read_pair
from tunekit.errors import UserError

PreferenceColumn = Literal["prompt", "chosen", "rejected", "instruction", "input", "system", "history", "tools"]
_PROMPTS = ("instruction", "prompt", *CHATS, "question", "input")
_OPENAI_SIDES = ("preferred_output", "non_preferred_output")
_KNOWN = {*_PROMPTS, *SIDES, *_OPENAI_SIDES, "context", "system", "history", "tools"}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_LIST = re.compile(r"\s*\[.*\]\s*", re.DOTALL)
_MESSAGES_AS_TEXT = re.compile(r"""(?is)\s*(\[\s*)?\{.*["'](role|from)["']\s*:\s*["'](assistant|gpt|user|human)["']""")


def read_preference(row: Mapping[str, Any], column_map: ColumnMap) -> list[Conversation]:
    columns = read_columns(row, column_map, _KNOWN)
    if all(columns.get(name) is not None for name in _OPENAI_SIDES):
        columns |= {side: columns[name] for side, name in zip(SIDES, _OPENAI_SIDES, strict=True)}
        if isinstance(request := columns.get("input"), Mapping):
            columns |= {"prompt": request.get("messages"), "tools": request.get("tools")}
    if not columns.keys() >= set(SIDES):
        raise _shape_error(row)
    # Tables give a row every column, so one that is filled comes first.
    prompts = [name for name in _PROMPTS if name in column_map] or [name for name in _PROMPTS if name in columns]
    question = max(prompts, key=lambda name: columns[name] not in (None, ""), default="prompt")
    if all(isinstance(columns[side], str) for side in SIDES):
        columns |= _parsed_texts({name: columns.get(name) for name in (question, *SIDES)}, question)
    prompt = columns.get(question)
    if question in CHATS or (isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt) and _LIST.fullmatch(prompt)):
        columns[question] = as_data(prompt or None, f"'{question}'")
    # An object where text is expected becomes its JSON text, which must not happen to a faulty message.
    for names in ([question], SIDES):
        if names[0] in CHATS or any(is_message(item) for name in names for item in _items(columns.get(name))):
            for name in names:
                read_turns(_items(columns[name]), name)
    return [_read_side(columns, question, side) for side in SIDES]


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * isinstance(value, Mapping)


def _read_side(columns: dict[str, Any], question: str, side: str) -> Conversation:
    prompt = columns.get(question)
    chat = read_pair(columns | {question: "" if prompt is None else prompt}, question, side)
    is_whole = len(chat.turns) <= len(_items(columns[side]))  # nothing was put before the side's own turns
    if is_whole and chat.turns and chat.turns[0].message["role"] != "system":
        asked = read_turns([item for item in _items(prompt)[:1] if is_message(item)], question)
        chat.turns[:0] = [turn for turn in asked if turn.message["role"] == "system"]
    if not is_whole and prompt is None:
        raise UserError(
            f"the row has no prompt, and '{side}' is not a whole chat. Fill in the prompt, or name its column, "
            "as in dataset.column_map='{prompt: COLUMN}'."
        )
    chat.shape = "preference pair"
    return completed(chat, columns)


def _parsed_texts(texts: dict[str, Any], question: str) -> dict[str, Any]:
    """Text that stands for messages: JSON, as in a CSV cell, or a transcript in the style of Anthropic's HH data."""
    prompt = texts[question] if isinstance(texts[question], str) else ""
    if all(_MESSAGES_AS_TEXT.match(texts[side]) for side in SIDES):
        return {side: as_data(texts[side], f"'{side}'") for side in SIDES}
    if all(len(_transcript(texts[side])) > 1 for side in SIDES):
        if not prompt or all(texts[side].startswith(prompt) for side in SIDES):
            return {side: _transcript(texts[side]) for side in SIDES}
    elif (turns := _transcript(prompt))[-1:] == [{"role": "Assistant", "content": ""}]:
        return {question: turns[:-1]} | {side: texts[side].strip() for side in SIDES}
    return {}


def _transcript(text: str) -> list[dict[str, str]]:
    before, *marked = _SPEAKER.split(text)
    if before or marked[:1] != ["Human"]:
        return []
    return [{"role": role, "content": said.strip()} for role, said in zip(marked[::2], marked[1::2], strict=True)]


def _shape_error(row: Mapping[str, Any]) -> UserError:
    mapping = "dataset.column_map='{prompt: COLUMN, chosen: COLUMN, rejected: COLUMN}'"
    found = f"the columns found ({', '.join(row) or 'none'}) do not include both 'chosen' and 'rejected'"
    if find_shape(row) is None:
        return UserError(f"{found}. Say which is which, as in {mapping}.")
    return UserError(
        f"{found}: this is a supervised row. Train on it with a recipe such as lora_single_device and "
        f"dataset=tunekit.data.chat_dataset, or name the two replies of a pair in {mapping}."
    )
