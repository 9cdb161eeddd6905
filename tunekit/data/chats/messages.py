"""Brings one chat's turns, in ShareGPT's or OpenAI's form, into the form that chat templates expect.

Errors here say what is wrong with a row; the caller adds which row it is.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunekit.data.chats.template import Message
from tunekit.data.sources.record import RowProblem, check_values
from tunekit.errors import UserError, suggest

MAX_TURNS = 1000  # each reply is rendered with all before it, so the time grows with the square

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "input"), "user"),
    **dict.fromkeys(("assistant", "gpt", "output"), "assistant"),
    **dict.fromkeys(("tool", "observation", "ipython", "function"), "tool"),
    "function_call": "function_call",
}
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Turn:
    message: Message
    trained: bool = True  # false for a reply of weight 0
    untrained_parts: list[tuple[int, int]] = field(default_factory=list)  # character ranges of the content

    @property
    def is_reply(self) -> bool:
        return bool(self.message["role"] == "assistant")


def say(role: str, value: Any) -> Turn:
    return Turn({"role": role, "content": as_text(value)})


def as_text(value: Any) -> str:
    """An object, a list or a number becomes its JSON text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_data(value: Any, what: str) -> Any:
    """Structured values may come as JSON text, as they do in a CSV cell."""
    if not isinstance(value, str):
        return value
    try:
        data = json.loads(value)
        check_values(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{what} is text that is not valid JSON ({error}): {value[:60]!r}") from error
    except RowProblem as error:
        raise UserError(f"{what} is unusable: {error}") from error
    return data


def is_message(value: Any) -> bool:
    keys = {str(key).lower() for key in value} if isinstance(value, Mapping) else set()
    return {"from", "value"} <= keys or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def read_turns(value: Any, column: str) -> list[Turn]:
    items = as_data(value, f"'{column}'")
    if not isinstance(items, list):
        raise UserError(f"'{column}' must be a list of messages, but its type is {type(items).__name__}.")
    turns: list[Turn] = []
    for number, item in enumerate(items, 1):
        try:
            turn, is_bare_call = _read_turn(item)
        except UserError as error:
            raise UserError(f"message {number} of '{column}' {error}") from error
        if is_bare_call and turns and turns[-1].is_reply:  # ShareGPT gives each call of one reply its own turn
            turns[-1].message.setdefault("tool_calls", []).extend(turn.message["tool_calls"])
        else:
            turns.append(turn)
    return turns


def read_tools(value: Any) -> list[Any] | None:
    tools = as_data(value, "'tools'") if value else None
    if not tools:
        return None
    tools = [as_data(tool, "an entry of 'tools'") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError("'tools' must be a list of objects, one for each tool.")
    return tools


def _read_turn(item: Any) -> tuple[Turn, bool]:
    if not isinstance(item, Mapping):
        raise UserError(f"must be an object with 'role' and 'content', but its type is {type(item).__name__}.")
    given = {str(key).lower(): value for key, value in item.items() if value is not None}
    name = given.get("role", given.get("from"))
    if name is None:
        raise UserError(f"has no 'role' or 'from'; its keys are {', '.join(map(str, item))}.")
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise UserError(f"has the unknown role {name!r}. {suggest(name, _ROLES)}")
    content, calls = given.get("content", given.get("value")), given.get("tool_calls") or given.get("function_call")
    is_bare_call = role == "function_call"
    if is_bare_call:
        role, content, calls = "assistant", None, content
    if calls and role != "assistant":
        raise UserError(f"has tool calls, but its role is {name!r}. Only the assistant calls tools.")
    if content is None and not calls:
        raise UserError(f"has no 'content' or 'value', or it is null; its keys are {', '.join(map(str, item))}.")

    text, untrained = _read_content(content, role)
    message: Message = {"role": role, "content": text}
    message |= {key: given[key] for key in ("name", "tool_call_id") if key in given}
    if calls:
        calls = as_data(calls, "has a tool call that")
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    reasoning = given.get("reasoning_content") or given.get("reasoning") or given.get("thinking")
    if reasoning and role == "assistant":
        message["reasoning_content"] = as_text(reasoning)
    trained = _is_trained(given) and (bool(calls) or not text or sum(b - a for a, b in untrained) < len(text))
    return Turn(message, trained, untrained), is_bare_call


def _read_content(content: Any, role: str) -> tuple[str, list[tuple[int, int]]]:
    is_parts = isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)
    # A tool's result is data, which may well have a "type" of its own.
    if not is_parts or (role == "tool" and not (content and all(_is_part(part) for part in content))):
        return as_text(content), []
    text, untrained = "", []
    for part in content:
        piece = part.get("text", part.get("content"))
        if part["type"] not in _TEXT_PARTS or not isinstance(piece, str):
            raise UserError(
                f"has a content part of type {part['type']!r} that is not text. This model reads only text."
            )
        if not _is_trained(part):
            untrained.append((len(text), len(text) + len(piece)))
        text += piece
    return text, untrained


def _is_part(part: Mapping[str, Any]) -> bool:
    return part["type"] in _TEXT_PARTS or str(part["type"]).startswith(("image", "input_"))


def _is_trained(item: Mapping[str, Any]) -> bool:
    if item.get("weight") not in (None, 0, 1):
        raise UserError(f"has the weight {item['weight']!r}. Use 1 to train on it, or 0 to keep it as context.")
    return bool(item.get("weight") != 0)


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise UserError(f"has a tool call without a 'name': {as_text(call)[:60]}")
    arguments = function.get("arguments", function.get("parameters")) or {}
    function = {"name": function["name"], "arguments": as_data(arguments, "has a tool call whose 'arguments'")}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})
