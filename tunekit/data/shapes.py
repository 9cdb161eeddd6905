"""Recognises what a row is from its columns: a chat, a prompt with its reply, or plain text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tunekit.data.messages import MAX_TURNS, Turn, as_data, as_text, is_message, read_tools, read_turns, say
from tunekit.errors import UserError, suggest

Column = Literal[
    "messages", "prompt", "completion", "instruction", "input", "output", "system", "history", "tools", "text"
]

# The columns that make each shape, in the order in which they are tried.
_SHAPES = [
    ("messages",),
    ("conversations",),
    ("conversation",),
    *(
        (question, reply)
        for question in ("instruction", "prompt", "input")
        for reply in ("output", "completion", "response")
    ),
    ("text",),
]
_DEFINING = frozenset(name for shape in _SHAPES for name in shape)
_REPLY_LIKE = frozenset({"answer", "completion", "label", "output", "response", "summary", "target"})
_MARKER = re.compile(r"\s*###\s*(System|Human|Assistant):[ \t]*\n?", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass
class Conversation:
    """Either `turns` or a plain `text`. Turns before `prompt_turns` are input, replies included."""

    shape: str
    turns: list[Turn] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str | None = None
    prompt_turns: int = 0
    flags: set[str] = field(default_factory=set)  # keys of findings.FINDINGS


def read_row(row: Mapping[str, Any], column_map: Mapping[Column, str]) -> Conversation:
    columns = _columns(row, column_map)
    if {"chosen", "rejected"} <= columns.keys():
        prompt = next((name for name in ("prompt", "conversations", "instruction") if name in columns), None)
        mapping = f"{{prompt: {prompt}, completion: chosen}}" if prompt else "{messages: chosen}"
        raise UserError(
            "this is a preference row, with 'chosen' and 'rejected', but the recipe is supervised. "
            f"To train on the chosen replies alone, set dataset.column_map='{mapping}'."
        )
    shape = _choose_shape(columns, row, column_map)
    if shape == ("text",):
        conversation = _read_text(columns)
    elif len(shape) == 1:
        conversation = Conversation("messages", read_turns(columns[shape[0]], shape[0]))
    else:
        conversation = _read_pair(columns, *shape)
    if conversation.text is None:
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


def column_name(row: Mapping[str, Any], name: str, setting: str) -> str:
    """The row's own spelling of a column that `setting` names."""
    found = name if name in row else next((key for key in row if _folded(key) == _folded(name)), None)
    if found is None:
        raise UserError(f"{setting} names the column '{name}', which the row lacks. {suggest(name, row)}")
    return found


def _folded(name: str) -> str:
    return name.strip().lower()


def _columns(row: Mapping[str, Any], column_map: Mapping[Column, str]) -> dict[str, Any]:
    """The row under lower-case names. A column that the map uses no longer counts under its own name."""
    used: set[str] = set()

    def take(name: str, target: str) -> Any:
        used.add(key := column_name(row, name, f"dataset.column_map.{target}"))
        return row[key]

    def value(target: str, source: str) -> Any:
        if source in row or not _PLACEHOLDER.search(source):
            return take(source, target)
        return _PLACEHOLDER.sub(lambda match: as_text(take(match[1], target)) if match[1] else match[0][0], source)

    mapped: dict[str, Any] = {target: value(target, source) for target, source in column_map.items()}
    columns: dict[str, Any] = {}
    for key in row.keys() - used:
        if (name := _folded(key)) in columns and name in _DEFINING - mapped.keys():
            raise UserError(f"two columns are named '{name}' but for letter case. Pick one in dataset.column_map.")
        columns[name] = row[key]
    return columns | mapped


def _choose_shape(columns: Mapping[str, Any], row: Mapping[str, Any], mapped: Mapping[Column, str]) -> tuple[str, ...]:
    # Tables give a row every column, empty where it belongs to another shape.
    present = [shape for shape in _SHAPES if all(name in columns for name in shape)]
    wanted = _DEFINING.intersection(mapped)
    fitting = [shape for shape in present if wanted <= {*shape, *(["input"] if "instruction" in shape else [])}]
    if fitting:
        return max(fitting, key=lambda shape: _filled(columns, shape))
    first, second = [*(key for key in row if isinstance(row[key], str)), "COLUMN", "COLUMN"][:2]
    lists = [key for key in row if isinstance(row[key], list) and row[key] and is_message(row[key][0])]
    mapping = f"{{messages: {lists[0]}}}" if lists else f"{{prompt: {first}, completion: {second}}}"
    raise UserError(
        f"the columns found ({', '.join(row) or 'none'}) fit no known shape: messages, conversations, instruction "
        f"and output, prompt and completion, or text. Say which is which, as in dataset.column_map='{mapping}'."
    )


def _filled(columns: Mapping[str, Any], shape: tuple[str, ...]) -> int:
    """2 if all of the shape's columns hold something, 1 if some do. Plain text yields to half a pair."""
    filled = [columns[name] not in (None, "") for name in shape]
    return any(filled) + (all(filled) and shape != ("text",))


def _read_pair(columns: Mapping[str, Any], question: str, reply: str) -> Conversation:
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
    if marked and not before:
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
