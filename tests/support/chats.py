"""Chats to tokenise, and what transformers makes of them."""

from functools import cache
from itertools import groupby
from operator import itemgetter

from helpers import write_rows
from transformers import PreTrainedTokenizerFast

from tunekit.data import chat_dataset, chat_tokenizer

STOP = "<|im_end|>"
NO_THOUGHT = "<think>\n\n</think>\n\n"
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b>", "parameters": {}}}]
reference = cache(PreTrainedTokenizerFast.from_pretrained)


def load(folder, rows, tokenizer=None, **options):
    return chat_dataset(chat_tokenizer(folder, **tokenizer or {}), data_files=write_rows(rows), **options)


def expected_ids(folder, messages, **options):
    """transformers' ids, through the last stop token."""
    ids = reference(folder).apply_chat_template(messages, return_dict=False, **options)
    return ids[: len(ids) - ids[::-1].index(reference(folder).eos_token_id)]


def stretches(folder, example, trained=True):
    """The text of each run of targets, or of each run of other tokens, over all the example's sequences."""
    runs = (
        run for each in example.sequences for run in groupby(zip(each.tokens, each.mask, strict=True), itemgetter(1))
    )
    return [reference(folder).decode([token for token, _ in run]) for flag, run in runs if flag == trained]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "météo", "arguments": arguments}}


def part(text, **more):
    return {"type": "text", "text": text, **more}


def random_chat(rng, with_tools):
    """Every turn holds a mark of its own, such as «R3», with R for a reply and P for the rest."""
    noise = [
        "",
        " ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "\u00a0",
        "e\u0301",
        "\u0301",
        "日本",
        "👩‍👧",
        "'s",
        " 123",
        "{{ x }}",
        ".",
    ]
    messages = []

    def text(kind):
        return "".join([*rng.choices(noise, k=2), f"«{kind}{len(messages)}»", *rng.choices(noise, k=2)])

    if rng.random() < 0.4:
        messages.append({"role": "system", "content": text("P")})
    for _ in range(rng.choice([1, 1, 2, 3, 9])):
        messages.append(user(text("P")))
        while with_tools and rng.random() < 0.3:
            messages.append(reply("", tool_calls=[call(city=text("R"))]))
            messages.append({"role": "tool", "content": text("P")})
        messages.append(reply(text("R")))
    return {"messages": messages, "tools": TOOLS if with_tools and rng.random() < 0.5 else None}
