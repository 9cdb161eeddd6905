"""Fits a chat to what its template can write, since a template drops the rest without a word."""

import re

from tunekit.data.chats.messages import Turn
from tunekit.data.chats.template import Abilities, Message
from tunekit.errors import UserError

_THINKING = re.compile(r"(?:\s*<think>)?((?:(?!<think>).)*?)</think>\n*(.*)", re.DOTALL)


def fit(turns: list[Turn], has_tools: bool, abilities: Abilities) -> None:
    """Refuse what the template would drop, and put reasoning where the template looks for it."""
    messages = [turn.message for turn in turns]
    needs = {
        "tool calls": not abilities.tool_calls and any("tool_calls" in each for each in messages),
        "a list of tools": not abilities.tools and has_tools,
        "tool results": not abilities.tool_results and any(each["role"] == "tool" for each in messages),
        "text beside a tool call": not abilities.text_with_calls
        and any("tool_calls" in each and each["content"].strip() for each in messages),
        "a system prompt": not abilities.system and messages[0]["role"] == "system",
    }
    if lost := next((what for what, missing in needs.items() if missing), None):
        raise UserError(
            f"the row has {lost}, which this chat template cannot render. "
            "Use a model whose template can, such as Qwen2.5, or set tokenizer.chat_template."
        )
    place_reasoning(turns, abilities)


def place_reasoning(turns: list[Turn], abilities: Abilities) -> None:
    for turn in turns:
        if turn.is_reply and ("reasoning_content" in turn.message or "</think>" in turn.message["content"]):
            old = turn.message["content"]
            _place_reasoning(turn.message, abilities.reasoning)
            shift = len(turn.message["content"]) - len(old)  # the content changes only at its start
            turn.untrained_parts = [(max(0, begin + shift), max(0, end + shift)) for begin, end in turn.untrained_parts]


def _place_reasoning(reply: Message, has_field: bool) -> None:
    content, reasoning = reply["content"], reply.pop("reasoning_content", "").strip("\n")
    if inline := _THINKING.match(content):
        if not reasoning and not has_field and "<think>" in content:
            return
        if reasoning.strip() and inline[1].strip() not in ("", reasoning.strip()):
            raise UserError("a reply has reasoning both in its own field and in a think block. Keep one of them.")
        content, reasoning = inline[2], reasoning or inline[1].strip("\n")
    if has_field:
        reply |= {"content": content, "reasoning_content": reasoning}
    elif inline or reasoning:
        reply["content"] = f"<think>\n{reasoning}\n</think>\n\n{content}"
