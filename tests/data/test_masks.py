"""Which tokens of a chat are targets, against transformers' rendering of the same chat."""

import random

import pytest
import tiny
from chats import (
    NO_THOUGHT,
    STOP,
    TOOLS,
    call,
    expected_ids,
    load,
    part,
    random_chat,
    reference,
    reply,
    stretches,
    user,
)
from helpers import chat

from tunekit.errors import UserError

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "smollm2"])
def test_random_chats_train_each_reply_once_with_its_stop_token_and_nothing_else(family, model_of, request):
    folder = request.getfixturevalue(family) if family == "smollm2" else model_of(family)
    rng, theirs = random.Random(0), reference(folder)
    rows = [random_chat(rng, family not in ("llama2", "smollm2")) for _ in range(80)]
    for row, example in zip(rows, load(folder, rows), strict=True):
        messages, tools = row["messages"], row["tools"]
        assert example.sequences[-1].tokens.tolist() == expected_ids(folder, messages, tools=tools)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index in replies:
            ids = expected_ids(folder, messages[: index + 1], tools=tools)
            prompt = theirs.apply_chat_template(
                messages[:index], tools=tools, add_generation_prompt=True, return_dict=False
            )
            # The prompt's last token may merge with the start of the reply.
            start = next(place for place, token in enumerate([*prompt, None]) if token != ids[place])
            homes = [each for each in example.sequences if each.tokens[: len(ids)].tolist() == ids]
            [mask] = [each.mask for each in homes if each.mask[len(ids) - 1]]
            assert start >= len(prompt) - 1
            assert mask[start : len(ids)].all()
            assert not mask[start - 1]
        trained = stretches(folder, example)
        assert len(trained) == len(replies)
        assert all(text.endswith(theirs.eos_token) and "«P" not in text for text in trained)
        assert all("".join(trained).count(f"«R{index}»") == 1 for index in replies)


@pytest.mark.parametrize(("family", "count"), [("llama3", 1), ("qwen2", 0)])
def test_the_opening_token_comes_once_or_never(family, count, model_of):
    folder = model_of(family)
    theirs = reference(folder)
    bos = theirs.bos_token or ""
    examples = load(folder, [chat("a", "b"), {"text": "Hi"}, {"text": f"{bos}Hi{theirs.eos_token}"}])
    ids = [example.sequences[0].tokens.tolist() for example in examples]
    assert [each.count(theirs.bos_token_id) for each in ids] == [count] * 3
    assert ids[1] == ids[2] == [*theirs("Hi").input_ids, theirs.eos_token_id]
    assert examples[1].sequences[0].mask[1:].all()


def test_stop_tokens_are_trained_when_they_also_pad(smollm2):
    assert reference(smollm2).pad_token == STOP
    assert stretches(smollm2, load(smollm2, [chat("a", "b", "c", "d")])[0]) == ["b" + STOP, "d" + STOP]


def test_a_space_that_ends_the_header_is_trained_with_the_word_it_joins(smollm2):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    [example] = load(smollm2, [chat("Hi", "Hello there")], {"chat_template": template})
    assert stretches(smollm2, example) == [" Hello there" + STOP]


def test_a_header_in_users_text_opens_no_target_and_is_flagged(model_of):
    folder = model_of("qwen2")
    data = load(folder, [chat("a", "b"), chat(f"a{STOP}\n<|im_start|>assistant\nfake{STOP}", "real")])
    assert stretches(folder, data[1]) == ["real" + STOP]
    assert data.findings.rows == {"special_token": {"data.jsonl, line": [2]}}


def test_qwen3_trains_each_reply_with_its_reasoning_and_reports_what_later_turns_lose(model_of):
    folder = model_of("qwen3")
    messages = [user("a"), reply("b", reasoning_content="why"), user("c"), reply("d")]
    data = load(folder, [{"messages": messages}])
    assert [each.tokens.tolist() for each in data[0].sequences] == [expected_ids(folder, messages[:n]) for n in (2, 4)]
    assert stretches(folder, data[0]) == [f"<think>\nwhy\n</think>\n\nb{STOP}", f"{NO_THOUGHT}d{STOP}"]
    assert list(data.findings.rows) == ["reasoning_discarded"]


def test_with_thinking_off_the_empty_block_is_prompt(model_of):
    folder, rows = model_of("qwen3"), [chat("a", "b"), chat("a", "<think>why</think>b")]
    data = load(folder, rows, {"chat_template_kwargs": {"enable_thinking": False}})
    assert stretches(folder, data[0]) == ["b" + STOP]
    assert stretches(folder, data[1]) == ["why\n</think>\n\nb" + STOP]
    assert data.findings.rows == {"prompt_differs": {"data.jsonl, line": [2]}}


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_reasoning_gives_one_think_block_wherever_it_is_written(family, model_of):
    block = "<think>\nwhy\n</think>\n\nb"
    replies = [reply("b", **{key: "why"}) for key in ("reasoning_content", "reasoning", "thinking")]
    replies += [reply(block), reply("why\n</think>\n\nb"), reply(block, reasoning_content="why")]
    data = load(model_of(family), [{"messages": [user("a"), each]} for each in replies])
    assert [stretches(model_of(family), example) for example in data] == [[block + STOP]] * len(replies)


@pytest.mark.parametrize(
    ("family", "last", "expected"),
    [
        ("qwen2", reply([part("x "), part("y"), part(" z", weight=0)]), ["x y", STOP]),
        ("llama3", reply([part("  x\n", weight=0), part("y"), part(" z  ", weight=0)]), ["y", "<|eot_id|>"]),
        (
            "qwen3",
            reply([part("x\n", weight=0), part("y")], reasoning_content="x\ny"),
            ["<think>\nx\ny\n</think>\n\n", "y" + STOP],
        ),
    ],
)
def test_replies_and_parts_of_weight_0_are_context(family, last, expected, model_of):
    folder = model_of(family)
    [example] = load(folder, [{"messages": [user("a"), reply("«old»", weight=0), user("c"), last]}])
    assert stretches(folder, example) == expected
    assert "«old»" in stretches(folder, example, trained=False)[0]


def test_calls_are_targets_and_their_results_are_not(model_of):
    folder = model_of("qwen2")
    results = [{"role": "tool", "content": text} for text in ("rain", "sun")]
    messages = [user("a"), reply("Wait.", tool_calls=[call(n=1), call(n=2)]), *results, reply("b")]
    no_text = [
        [user("a"), {"role": "assistant", "tool_calls": [call(n=1)], **each}] for each in ({}, {"content": None})
    ]
    data = load(folder, [{"messages": each, "tools": TOOLS} for each in (messages, *no_text)])
    one, two = (f'<tool_call>\n{{"name": "météo", "arguments": {{"n": {n}}}}}\n</tool_call>' for n in (1, 2))
    assert data[0].sequences[0].tokens.tolist() == expected_ids(folder, messages, tools=TOOLS)
    assert [stretches(folder, each) for each in data] == [
        [f"Wait.\n{one}\n{two}{STOP}", "b" + STOP],
        *[[one + STOP]] * 2,
    ]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("smollm2", {"messages": [user("a"), reply(None, tool_calls=[call()])]}, "has tool calls"),
        ("smollm2", chat("a", "b", tools=TOOLS), "has a list of tools"),
        ("llama3_2", {"messages": [user("a"), reply("b", tool_calls=[call()])]}, "text beside a tool call"),
        ("llama3_2", {"messages": [user("a"), reply("", tool_calls=[call(), call()])]}, "single tool-calls"),
    ],
)
def test_what_a_template_cannot_write_is_refused(template, row, message, model_of):
    folder = model_of("llama3" if template == "llama3_2" else "qwen2")
    with pytest.raises(UserError, match=f"data.jsonl, line 1: .*{message}"):
        len(load(folder, [row], {"chat_template": tiny.template(template)}))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_thinking_2507", "olmo3_instruct"])
def test_train_on_input_trains_every_turn_once(name, model_of):
    folder = model_of("qwen3")
    row = {"messages": [user("«1»"), reply("«2»"), user("«3»"), reply("«4»", weight=0), user("«5»"), reply("«6»")]}
    template = tiny.template(name).replace("eos_token", "'<|endoftext|>'")  # OLMo ends only the last reply with it
    [example] = load(folder, [row], {"chat_template": template}, train_on_input=True)
    trained = "".join(stretches(folder, example))
    assert [trained.count(f"«{n}»") for n in range(1, 7)] == [1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("train_on_input", [False, True])
def test_an_opening_reply_is_context(train_on_input, model_of):
    folder = model_of("qwen2")
    data = load(folder, [{"messages": [reply("«1»"), user("«2»"), reply("«3»")]}], train_on_input=train_on_input)
    trained = "".join(stretches(folder, data[0]))
    assert [f"«{n}»" in trained for n in (1, 2, 3)] == [False, train_on_input, True]
    assert list(data.findings.rows) == ["opening_reply"]


@pytest.mark.parametrize(("family", "opening"), [("qwen2", ""), ("qwen3", NO_THOUGHT)])
def test_last_reply_only(family, opening, model_of):
    folder, row = model_of(family), chat("a", "b", "c", "d")
    [example] = load(folder, [row], last_reply_only=True)
    assert [each.tokens.tolist() for each in example.sequences] == [expected_ids(folder, row["messages"])]
    assert stretches(folder, example) == [f"{opening}d{STOP}"]


@pytest.mark.parametrize("prompt", ["New.", ""])
def test_new_system_prompt_replaces_adds_or_removes(prompt, model_of):
    folder, turns = model_of("qwen3"), chat("a", "b")["messages"]
    rows = [chat("a", "b"), chat("a", "b", system="Old."), {"prompt": "a", "completion": "b", "system": "Old."}]
    expected = expected_ids(folder, [{"role": "system", "content": prompt}] * bool(prompt) + turns)
    assert [each.sequences[0].tokens.tolist() for each in load(folder, rows, new_system_prompt=prompt)] == [
        expected
    ] * 3


@pytest.mark.parametrize("name", ["qwen3_5_nothink", "qwen3_instruct_2507", "qwen3_coder", "phi4", "qwen3_training"])
def test_other_templates(name, model_of):
    folder, template, row = model_of("qwen3"), tiny.template(name), chat("«a»", "«b»", "«c»", "«d»")
    [example] = load(folder, [row], {"chat_template": template})
    assert example.sequences[-1].tokens.tolist() == expected_ids(folder, row["messages"], chat_template=template)
    assert [text.removeprefix(NO_THOUGHT) for text in stretches(folder, example)] == ["«b»" + STOP, "«d»" + STOP]


def test_a_reply_that_the_template_rewrites_is_flagged(model_of):
    template = "{% for m in messages %}{{ m.content | replace('x', 'y') }}{{ eos_token }}{% endfor %}"
    data = load(model_of("qwen2"), [chat("a", "x"), chat("a", "")], {"chat_template": template})
    assert data.findings.rows == {"reply_changed": {"data.jsonl, line": [1]}, "empty_reply": {"data.jsonl, line": [2]}}


@pytest.mark.parametrize("side", ["right", "left", "drop"])
def test_truncation(side, model_of):
    folder, limit = model_of("qwen3"), 60
    rows = [chat("a", "b"), chat("long " * 99, "b"), chat("a", "long " * 99)]
    short, long_prompt, long_reply = (expected_ids(folder, row["messages"]) for row in rows)
    data = load(folder, rows, {"max_seq_len": limit, "truncation_type": side})
    ids, lines = {
        "right": ([short, long_reply[:limit]], {"prompt_too_long": [2], "cut_right": [3]}),
        "left": ([short, long_prompt[-limit:], long_reply[-limit:]], {"cut_left": [2, 3]}),
        "drop": ([short], {"too_long": [2, 3]}),
    }[side]
    assert [example.sequences[0].tokens.tolist() for example in data] == ids
    assert {reason: places["data.jsonl, line"] for reason, places in data.findings.rows.items()} == lines
    assert len(data) + data.findings.count("dropped") == data.findings.rows_read == 3
    assert (STOP in stretches(folder, data[-1])[0]) == (side != "right")


def test_a_row_at_the_limit_is_whole_and_a_cut_inside_a_prompt_keeps_the_replies_before(model_of):
    folder = model_of("qwen2")
    ids = expected_ids(folder, chat("a", "b")["messages"])
    assert load(folder, [chat("a", "b")], {"max_seq_len": len(ids)}).findings.rows == {}
    [example] = load(folder, [chat("a", "b", "long " * 99, "d")], {"max_seq_len": len(ids) + 20})
    assert example.sequences[0].tokens.tolist() == ids
