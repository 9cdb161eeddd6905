"""Recognises what a row is from its columns: a chat, a prompt with its reply, or plain text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tunekit.data.chats.columns import ColumnMap, read_columns
from tunekit.data.chats.messages import MAX_TURNS, Turn, as_data, as_text, is_message, read_tools, read_turns, say
from tunekit.errors import UserError

CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "input")
_REPLIES = ("output", "completion", "response")
# The columns that make each shape, in the order in which they are tried.
_SHAPES: list[tuple[str, ...]] = [*product(CHATS), *product(_PROMPTS, _REPLIES), ("src", "tgt"), ("text",)]
SIDES = ("chosen", "rejected")
SRC_AND_TGT = "src and tgt"
_DEFINING = frozenset(name for shape in _SHAPES for name in shape)
_REPLY_LIKE = frozenset({*_REPLIES, "answer", "label", "summary", "target"})
_KNOWN = _DEFINING | _REPLY_LIKE | {"system", "history", "tools", "context", "question", *SIDES}
_MARKER = re.compile(r"###\s*(System|Human|Assistant):", re.IGNORECASE)


@dataclass
class Conversation:
    """Either `turns` or a plain `text`. Turns before `prompt_turns` are input, replies included."""

    shape: str
    turns: list[Turn] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    prompt_turns: int = 0
    flags: set[str] = field(default_factory=set)  # keys of findings.FINDINGS


def read_row(row: Mapping[str, Any], column_map: ColumnMap) -> Conversation:
    columns = read_columns(row, column_map, _KNOWN)
    if set(SIDES) <= columns.keys() and column_map.keys().isdisjoint({"messages", "text", *_REPLIES}):
        raise _preference_error(columns)
    if (shape := _choose_shape(columns, column_map)) is None:
        raise _shape_error(row)
    if shape == ("text",):
        conversation = _read_text(columns)
    elif len(shape) == 1:
        conversation = Conversation("messages", read_turns(columns[shape[0]], shape[0]))
    elif shape == ("src", "tgt"):
        conversation = _read_rounds(columns)
    else:
        conversation = read_pair(columns, *shape)
    return completed(conversation, columns) if conversation.text is None else conversation


def find_shape(row: Mapping[str, Any]) -> tuple[str, ...] | None:
    return _choose_shape(read_columns(row, {}, _KNOWN), {})


def completed(conversation: Conversation, columns: Mapping[str, Any]) -> Conversation:
    """The chat, with the row's tools and system prompt."""
    if len(conversation.turns) > MAX_TURNS:
        raise UserError(f"the chat has {len(conversation.turns):,} turns and the limit is {MAX_TURNS:,}. Split it.")
    conversation.tools = read_tools(columns.get("tools"))
    if system := as_text(columns.get("system")):
        _add_system(conversation, system)
    return conversation


def set_system(conversation: Conversation, prompt: str) -> None:
    """Replace the chat's system turns. An empty prompt only removes them."""
    is_system = [turn.message["role"] == "system" for turn in conversation.turns]
    conversation.prompt_turns += bool(prompt) - sum(is_system[: conversation.prompt_turns])
    others = [turn for turn, removed in zip(conversation.turns, is_system, strict=True) if not removed]
    conversation.turns = [say("system", prompt), *others] if prompt else others


def _choose_shape(columns: Mapping[str, Any], column_map: ColumnMap) -> tuple[str, ...] | None:
    """The fullest shape that uses what is mapped. Tables give a row every column, empty if it is another shape's."""
    wanted = _DEFINING.intersection(column_map)
    fitting = [
        shape
        for shape in _SHAPES
        if shape[0] in columns and shape[-1] in columns
        if wanted.issubset((*shape, "input") if "instruction" in shape else shape)
    ]
    return max(fitting, key=lambda shape: _filled(columns, shape), default=None)


def _filled(columns: Mapping[str, Any], shape: tuple[str, ...]) -> int:
    """2 if all of the shape's columns hold something, 1 if some do. Plain text yields to half a pair."""
    filled = [columns[name] not in (None, "") for name in shape]
    return any(filled) + (all(filled) and shape != ("text",))


def read_pair(columns: Mapping[str, Any], question: str, reply: str) -> Conversation:
    if missing := [name for name in (question, reply) if columns[name] is None]:
        raise UserError(f"'{missing[0]}' is null. Fill it in, or remove the row.")
    prompt = columns[question]
    if question == "instruction" and (material := columns.get("input", columns.get("context"))) not in (None, ""):
        prompt = "\n\n".join(filter(None, [as_text(prompt), as_text(material)]))
    history = _read_history(columns.get("history"))
    asked, answered = _turns_of(prompt, question, "user"), _turns_of(columns[reply], reply, "assistant")
    if answered and answered[0].message["role"] in ("system", "user"):  # the reply's column holds the whole chat
        return Conversation("prompt and completion", answered, prompt_turns=len(answered) - 1)
    shape = "Alpaca" if question == "instruction" else "prompt and completion"
    return Conversation(shape, history + asked + answered, prompt_turns=0 if history else len(asked))


def _read_rounds(columns: Mapping[str, Any]) -> Conversation:
    """PaddleNLP's rows, in which two lists are the rounds of a chat."""
    prompts, replies = (each if isinstance(each, list) else [each] for each in (columns["src"], columns["tgt"]))
    if None in prompts + replies:
        raise UserError(f"'{'src' if None in prompts else 'tgt'}' is null. Fill it in, or remove the row.")
    if len(prompts) != len(replies):
        raise UserError(f"'src' has {len(prompts)} round(s) and 'tgt' has {len(replies)}. Give each prompt one reply.")
    return Conversation(SRC_AND_TGT, _read_history([list(pair) for pair in zip(prompts, replies, strict=True)]))


def _turns_of(value: Any, column: str, role: str) -> list[Turn]:
    items = value if isinstance(value, list) else [value]
    return read_turns(items, column) if items and all(map(is_message, items)) else [say(role, value)]


def _read_history(value: Any) -> list[Turn]:
    pairs = as_data(value, "'history'") if value else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError("'history' must be a list of [prompt, reply] pairs.")
    return [turn for prompt, reply in pairs for turn in (say("user", prompt), say("assistant", reply))]


def _read_text(columns: Mapping[str, Any]) -> Conversation:
    text = columns["text"]
    if not isinstance(text, str | None):
        raise UserError(f"'text' must be a string, but its type is {type(text).__name__}.")
    before, *marked = _MARKER.split(text or "")
    if marked and not before.strip():
        pairs = zip(marked[::2], marked[1::2], strict=True)
        turns = read_turns([{"role": role, "content": content.strip()} for role, content in pairs], "text")
        return Conversation("### Human text", turns)
    flags = {"reply_column_unused"} if _REPLY_LIKE & columns.keys() else set()
    return Conversation("plain text", text=text or "", flags=flags | ({"markers_unused"} if marked else set()))


def _add_system(conversation: Conversation, system: str) -> None:
    own = [turn.message["content"] for turn in conversation.turns[:1] if turn.message["role"] == "system"]
    if not own:
        conversation.turns.insert(0, say("system", system))
        conversation.prompt_turns += 1
    elif own != [system]:
        raise UserError("the row has a 'system' column and a different system turn. Keep one of them.")


def _preference_error(columns: Mapping[str, Any]) -> UserError:
    prompt = next((name for name in (*_PROMPTS, "question", *CHATS) if name in columns), None)
    whole = "text" if isinstance(columns["chosen"], str) else "messages"
    mapping = f"prompt: {prompt}, completion: chosen" if prompt else f"{whole}: chosen"
    return UserError(
        "this is a preference row, with 'chosen' and 'rejected', which chat_dataset does not read. "
        "To train on such pairs, use the recipe dpo with dataset=tunekit.data.preference_dataset. "
        f"To train on the chosen replies alone, set dataset.column_map='{{{mapping}}}'."
    )


def _shape_error(row: Mapping[str, Any]) -> UserError:
    chats = [key for key, value in row.items() if isinstance(value, list) and value and is_message(value[0])]
    longest = sorted(row, key=lambda key: len(as_text(row[key])))[-2:]  # ids and labels are short
    texts = [key for key in row if key in longest] or ["COLUMN"]
    if chats:
        mapping = f"messages: {chats[0]}"
    else:
        mapping = f"prompt: {texts[0]}, completion: {texts[1]}" if len(texts) > 1 else f"text: {texts[0]}"
    return UserError(
        f"the columns found ({', '.join(row) or 'none'}) fit no known shape: messages, conversations, instruction "
        "and output, prompt and completion, src and tgt, or text. "
        f"Say which is which, as in dataset.column_map='{{{mapping}}}'."
    )
