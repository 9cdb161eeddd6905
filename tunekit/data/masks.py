"""Renders a chat with its template and finds the characters to train on, with no markers in the template.

A reply is what the chat up to it adds to the prompt before it, through its stop token. Most templates keep that text
when more turns follow, and then one sequence holds every reply. Where a template rewrites it (Qwen3), the reply gets a
sequence of its own, so that it is trained in the context that it has at inference.
"""

import re
from dataclasses import dataclass, field

from tunekit.data.messages import Turn
from tunekit.data.shapes import Conversation
from tunekit.data.template import PROBE, Abilities, Message
from tunekit.data.tokenizer import ChatTokenizer
from tunekit.errors import UserError

Span = tuple[int, int]
_THINKING = re.compile(r"(?:\s*<think>)?((?:(?!<think>).)*?)</think>\n*(.*)", re.DOTALL)


@dataclass
class Rendered:
    """One sequence as text. Tokens that touch a `trained` range are targets, and so are inputs if asked."""

    text: str
    trained: list[Span] = field(default_factory=list)
    withheld: list[Span] = field(default_factory=list)  # replies that are no targets even when inputs are
    trains_input: bool = False


def render_chat(
    chat: Conversation, tokenizer: ChatTokenizer, *, train_on_input: bool, last_reply_only: bool
) -> list[Rendered]:
    """The chat's sequences, the fullest last; none if it has no reply to train on. It adds to `chat.flags`."""
    replies = [index for index, turn in enumerate(chat.turns) if turn.is_reply and index > 0]
    first = 0 if train_on_input else chat.prompt_turns
    chosen = [index for index in replies if index >= first and chat.turns[index].trained]
    if not chosen:
        return []
    chosen = chosen[-1:] if last_reply_only else chosen
    if replies[-1] < len(chat.turns) - 1:
        chat.flags.add("unanswered")
    if chat.turns[0].is_reply:
        chat.flags.add("opening_reply")
    turns = chat.turns[: chosen[-1] + 1]
    _fit(turns, chat, tokenizer.template.abilities)

    sequences: list[Rendered] = []
    for index in reversed([index for index in replies if index < len(turns)] if train_on_input else chosen):
        text, start = _render_reply(turns[: index + 1], chat, tokenizer)
        spans = _trained_spans(turns[index], text, start) if index in chosen else []
        if spans:
            home = next((each for each in sequences if each.text.startswith(text)), None)
            if home is None:
                sequences.append(home := Rendered(text, trains_input=train_on_input and not sequences))
            home.trained += spans
        if train_on_input:
            sequences[0].withheld.append(_as_context(text, start, sequences[0].text, tokenizer))
    if any(turn.message.get("reasoning_content", "").strip() not in sequences[0].text for turn in turns):
        chat.flags.add("reasoning_discarded")
    return sequences[::-1]


def _render_reply(turns: list[Turn], chat: Conversation, tokenizer: ChatTokenizer) -> tuple[str, int]:
    """The chat through the stop token of its last turn, and where that reply starts."""
    template, (stop, after) = tokenizer.template, tokenizer.reply_ending
    *before, reply = messages = [turn.message for turn in turns]
    text, prompt = template.render(messages, chat.tools), template.render(before, chat.tools, prompt=True)
    start = len(prompt)
    if not text.startswith(prompt):
        chat.flags.add("prompt_differs")
        probed = template.render([*before, {"role": "assistant", "content": PROBE}], chat.tools)
        start = _common_length(text, probed.rpartition(PROBE)[0])
    text = text.removesuffix(after)
    if not text.endswith(stop):  # a call to a tool may end with a token of its own
        endings = list(tokenizer.special_text.finditer(text, start))
        if not endings:
            raise UserError("the chat template writes no stop token after one of its replies.")
        text = text[: endings[-1].end()]
    if reply["content"].strip() not in text[start:]:
        chat.flags.add("reply_changed")
    if not reply["content"].strip() and "tool_calls" not in reply:
        chat.flags.add("empty_reply")
    return text, start


def _trained_spans(turn: Turn, text: str, start: int) -> list[Span]:
    """The reply, less its parts of weight 0."""
    edges = [start]
    if turn.untrained_parts:
        content = turn.message["content"]
        if (found := text.find(content.strip(), start)) < 0:
            raise UserError("the chat template rewrites a reply, so its parts of weight 0 cannot be found.")
        origin = found - (len(content) - len(content.lstrip()))  # the template may have trimmed it
        end = found + len(content.rstrip()) - (found - origin)
        end = origin + len(content) if text.startswith(content[found - origin :], found) else end
        edges += [min(max(origin + edge, start), end) for part in turn.untrained_parts for edge in part]
    edges.append(len(text))
    return [(begin, end) for begin, end in zip(edges[::2], edges[1::2], strict=True) if begin < end]


def _as_context(text: str, start: int, full: str, tokenizer: ChatTokenizer) -> Span:
    """Where the reply that ends `text` lies in the full chat, which may render it differently."""
    if full.startswith(text):
        return start, len(text)
    stop = tokenizer.reply_ending[0]
    # Its place is known by the stop tokens before it, and it follows the header that it has in `text`.
    stops = [match.end() for match in re.finditer(re.escape(stop), full)]
    earlier = text.count(stop, 0, start)
    header_start = stops[earlier - 1] if earlier else 0
    header = text[text.rfind(stop, 0, start) + len(stop) if earlier else 0 : start]
    last = min(text.count(stop), len(stops))
    return header_start + _common_length(header, full[header_start:]), stops[last - 1]


def _fit(turns: list[Turn], chat: Conversation, abilities: Abilities) -> None:
    """Refuse what the template would drop, and put reasoning where the template looks for it."""
    messages = [turn.message for turn in turns]
    needs = {
        "tool calls": not abilities.tool_calls and any("tool_calls" in each for each in messages),
        "a list of tools": not abilities.tools and chat.tools,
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


def _common_length(first: str, second: str) -> int:
    return next(
        (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
