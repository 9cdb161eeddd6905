"""torchtune's tokenizer and dataset nodes, translated and then read, against transformers' ids for the same chats."""

import shutil
from pathlib import Path

import pytest
import yaml
from chats import STOP, expected_ids, reference, reply, stretches, user
from helpers import chat, job, refused, steps, train, write_module, write_rows
from test_torchtune import CONFIG
from vocabularies import saved, write_sentencepiece

from tunekit import instantiate, load_config
from tunekit.data import chat_dataset, chat_tokenizer, hold_out
from tunekit.errors import UserError

QWEN = "models.qwen2_5.qwen2_5_tokenizer"
LLAMA2 = "models.llama2.llama2_tokenizer"
TASK = "Below is an instruction that describes a task"
ASK = ". Write a response that appropriately completes the request.\n\n### Instruction:\nQ\n\n"
ALPACA = f"{TASK}{ASK}### Response:\n"
WITH_INPUT = f"{TASK}, paired with an input that provides further context{ASK}### Input:\n{{I}}\n\n### Response:\n"
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SIDES = [[user("Q"), reply("A")], [user("Q"), reply("B")]]
LOCAL = {"source": "json", "data_files": "data.jsonl"}


@pytest.fixture
def qwen(model_of):
    return model_of("qwen2")


def node(path, /, **arguments):
    return {"_component_": f"torchtune.{path}", **arguments}


def native(**config):
    Path("tune.yaml").write_text(yaml.safe_dump(CONFIG | config))
    return load_config("tune.yaml")


def built(folder, dataset, **tokenizer):
    files = {"path": str(folder / "vocab.json"), "merges_file": str(folder / "merges.txt")}
    config = native(tokenizer=node(QWEN, **files, **tokenizer), dataset=dataset)
    return hold_out(instantiate(config["dataset"], instantiate(config["tokenizer"])), 0)[0]


def ids(dataset):
    return [each.tokens.tolist() for example in dataset for each in example.sequences]


@pytest.mark.parametrize(
    ("name", "arguments", "row", "prompt"),
    [
        ("alpaca", {}, {"instruction": "Q", "input": "{I}", "output": "A"}, WITH_INPUT),
        ("alpaca_cleaned", {"packed": True}, {"instruction": "Q", "input": "", "output": "A"}, ALPACA),
        ("alpaca", {"column_map": {"instruction": "q", "output": "a"}}, {"q": "Q", "a": "A", "text": "x"}, ALPACA),
        ("alpaca", {"column_map": {"input": "i"}}, {"instruction": "Q", "i": "{I}", "output": "A"}, WITH_INPUT),
        ("instruct", {}, {"instruction": "unused", "input": "Q", "output": "A"}, "Q"),
        ("instruct", {"column_map": {"input": "q", "output": "a"}}, {"q": "Q", "a": "A"}, "Q"),
        ("instruct", {"template": "AlpacaInstructTemplate"}, {"instruction": "Q", "output": "A"}, ALPACA),
        (
            "instruct",
            {"template": "torchtune.data.SummarizeTemplate", "column_map": {"dialogue": "d"}},
            {"d": "Q", "output": "A"},
            "Summarize this dialogue:\nQ\n---\nSummary:\n",
        ),
        ("grammar", {}, {"input": "Q", "output": "A"}, "Q"),
        ("samsum", {"num_proc": 4}, {"id": "1", "dialogue": "Q", "summary": "A"}, "Q"),
        ("slimorca", {"column_map": {"conversations": "turns"}}, {"turns": SHAREGPT}, "Q"),
        ("chat", {"conversation_style": "sharegpt"}, {"conversations": SHAREGPT}, "Q"),
    ],
)
def test_supervised_builders(name, arguments, row, prompt, qwen):
    write_rows([row])
    dataset = built(qwen, node(f"datasets.{name}_dataset", **LOCAL, **arguments))
    assert ids(dataset) == [expected_ids(qwen, [user(prompt), reply("A")])]
    if "alpaca" in name:
        assert dataset[0].target_count == dataset[0].token_count - 1
    else:
        assert stretches(qwen, dataset[0]) == ["A" + STOP]


@pytest.mark.parametrize(
    ("name", "arguments", "row"),
    [
        ("stack_exchange_paired", {}, {"question": "Q", "response_j": "A", "response_k": "B"}),
        ("stack_exchanged_paired", {"column_map": {"prompt": "q"}}, {"q": "Q", "chosen": "A", "rejected": "B"}),
        ("preference", {"column_map": {"chosen": "a", "rejected": "b"}}, {"a": SIDES[0], "b": SIDES[1]}),
        ("hh_rlhf_helpful", {"train_on_input": True}, {"chosen": SIDES[0], "rejected": SIDES[1]}),
    ],
)
def test_preference_builders(name, arguments, row, qwen):
    write_rows([row])
    dataset = built(qwen, node(f"datasets.{name}_dataset", **LOCAL, **arguments))
    assert ids(dataset) == [expected_ids(qwen, side) for side in SIDES]
    assert stretches(qwen, dataset[0]) == ["A" + STOP, "B" + STOP]


@pytest.mark.parametrize(
    ("name", "arguments", "column", "ending"),
    [
        ("text_completion", {"packed": True, "split_across_pack": True}, "text", STOP),
        ("text_completion", {"column": "body", "add_eos": False}, "body", ""),
        ("wikitext", {}, "page", STOP),
        ("cnn_dailymail_articles", {}, "article", STOP),
    ],
)
def test_text_builders_keep_rows_apart_and_never_parse_them(name, arguments, column, ending, qwen):
    texts = ["### Human: a", "word " * 400]
    write_rows([{column: text} for text in texts])
    builder, whole = node(f"datasets.{name}_dataset", **LOCAL, **arguments), [text + ending for text in texts]
    assert ids(built(qwen, builder)) == reference(qwen)(whole).input_ids
    assert ids(built(qwen, builder, max_seq_len=30)) == [each[:30] for each in reference(qwen)(whole).input_ids]


@pytest.mark.parametrize(
    ("name", "arguments", "where"),
    [
        ("alpaca", {"split": "train[:95%]"}, {"source": "tatsu-lab/alpaca"}),
        ("alpaca_cleaned", {"data_files": "inside.json"}, {"source": "yahma/alpaca-cleaned"}),
        ("alpaca_cleaned", {"data_files": "data.jsonl"}, {}),
        ("grammar", {}, {"source": "liweili/c4_200m"}),
        ("samsum", {}, {"source": "Samsung/samsum"}),
        ("slimorca", {}, {"source": "Open-Orca/SlimOrca-Dedup"}),
        ("hh_rlhf_helpful", {}, {"source": "RLHFlow/HH-RLHF-Helpful-standard"}),
        ("stack_exchange_paired", {}, {"source": "lvwerra/stack-exchange-paired", "data_dir": "data/rl"}),
        ("stack_exchange_paired", {"source": "copy"}, {"source": "copy", "data_dir": "data/rl"}),
        ("wikitext", {}, {"source": "EleutherAI/wikitext_document_level", "name": "wikitext-103-v1"}),
        ("wikitext", {"source": "me/wiki", "subset": "small"}, {"source": "me/wiki", "name": "small"}),
        ("cnn_dailymail_articles", {}, {"source": "ccdv/cnn_dailymail", "name": "3.0.0"}),
    ],
)
def test_default_sources(name, arguments, where):
    write_rows([chat("a", "b")])
    Path("copy/data/rl").mkdir(parents=True)
    dataset = native(dataset=node(f"datasets.{name}_dataset", **arguments))["dataset"]
    assert {key: dataset[key] for key in ("source", "name", "data_dir") if key in dataset} == where


def test_a_list_of_datasets_with_slices_csv_keywords_and_old_keys(qwen):
    write_rows([chat(str(number), "A") for number in range(4)])
    Path("more.csv").write_text("input:output\nQ:" + "word " * 100)
    old = {"max_seq_len": 150, "chat_format": "torchtune.data.MistralChatFormat"}
    first = node("datasets.chat_dataset", **LOCAL, split="train[:50%]", conversation_style="openai", **old)
    second = node("datasets.instruct_dataset", source="csv", data_files="more.csv", sep=":")
    texts = [("0", "A"), ("1", "A"), ("Q", "word " * 100)]
    expected = [expected_ids(qwen, [user(f"[INST] {asked} [/INST] "), reply(said)])[:150] for asked, said in texts]
    assert ids(built(qwen, [first, second])) == expected
    with pytest.raises(UserError, match=r"dataset\.max_seq_len is now tokenizer\.max_seq_len"):
        built(qwen, first, max_seq_len=64)


def test_filter_fn_is_applied_afresh_when_its_code_changes(qwen):
    write_rows([chat("Q", "A", score=score) for score in (1, 5, 9)])
    builder = node("datasets.chat_dataset", **LOCAL, filter_fn={"_component_": "filters.scored", "limit": 5})

    def kept(test):
        write_module("filters", f"def scored(limit):\n    return lambda row: {test}\n")
        return [each.row["score"] for each in built(qwen, builder)]

    assert (kept("row['score'] >= limit"), kept("row['score'] < limit")) == ([5, 9], [1])
    for test, cause in [("False", "keeps none of the 3 rows"), ("row['x']", r"line 1: dataset\.filter_fn raised")]:
        with pytest.raises(UserError, match=cause):
            kept(test)


@pytest.mark.parametrize(
    ("template", "asked", "said"),
    [
        ("torchtune.data.QuestionAnswerTemplate", "Question: Q\n\nAnswer: ", "A"),
        ("torchtune.data.GrammarErrorCorrectionTemplate", "Correct this to standard English: Q\n---\nCorrected: ", "A"),
        ({"user": ["it's {{ é }} \\", None], "assistant": ["<", ">"], "ipython": ["", ""]}, "it's {{ é }} \\Q", "<A>"),
    ],
)
def test_a_prompt_template_is_trained_and_saved(template, asked, said, qwen):
    config = native(tokenizer=node(QWEN, path=str(qwen / "vocab.json"), prompt_template=template, pad_token="x"))
    tokenizer, expected = instantiate(config["tokenizer"]), expected_ids(qwen, [user(asked), reply(said)])
    dataset = chat_dataset(tokenizer, data_files=write_rows([chat("Q", "A")]))
    assert (ids(dataset), dataset.findings.rows) == ([expected], {})
    assert stretches(qwen, dataset[0]) == [said + STOP]
    assert saved(tokenizer).apply_chat_template(SIDES[0]).input_ids[:-1] == expected


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({}, "[INST] Q [/INST] A "),
        ({"prompt_template": "torchtune.models.llama2.Llama2ChatTemplate"}, "[INST] Q [/INST] A "),
        ({"prompt_template": None}, "QA"),
        ({"prompt_template": "torchtune.data.QuestionAnswerTemplate"}, "Question: Q\n\nAnswer: A"),
    ],
)
def test_llama_2s_prompt_template_is_its_whole_format(arguments, text):
    library = write_sentencepiece("model")
    tokenizer = instantiate(native(tokenizer=node(LLAMA2, path="model/tokenizer.model", **arguments))["tokenizer"])
    dataset = chat_dataset(tokenizer, data_files=write_rows([chat("Q", "A", "Q", "A")]))
    assert ids(dataset) == [library.encode(text, add_bos=True, add_eos=True) * 2]


def test_the_hugging_face_tokenizer_takes_its_settings_from_the_named_folder(qwen):
    files = {"tokenizer_json_path": shutil.copy(qwen / "tokenizer.json", "own.json"), "truncation_type": "left"}
    files |= {"tokenizer_config_json_path": str(qwen / "tokenizer_config.json"), "max_seq_len": 9}
    given = node("modules.transforms.tokenizers.HuggingFaceModelTokenizer", **files)
    dataset = chat_dataset(instantiate(native(tokenizer=given)["tokenizer"]), data_files=write_rows([chat("Q", "A")]))
    assert ids(dataset) == [expected_ids(qwen, SIDES[0])[-9:]]
    with pytest.raises(UserError, match="generation_config_path"):
        native(tokenizer=given | {"generation_config_path": "elsewhere.json"})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer": node(QWEN, prompt_template="torchtune.data.ChatMLTemplate")}, "ChatML already"),
        ({"tokenizer": node(QWEN, prompt_template="torchtune.data.SummariseTemplate")}, "mean 'SummarizeTemplate'"),
        ({"tokenizer": node(QWEN, prompt_template="mine.SummarizeTemplate")}, "Write it as a mapping"),
        ({"dataset": node("datasets.instruct_dataset", template="mine.Template")}, "Write it in dataset.column_map"),
        ({"dataset": node("datasets.alpaca_dataset", column_map="input")}, "must be a mapping"),
    ],
)
def test_what_cannot_be_translated_is_named(config, cause):
    with pytest.raises(UserError, match=cause):
        native(**config)


OWN = """
from types import SimpleNamespace
import torch

class Rows(torch.utils.data.Dataset):
    def __init__(self, tokenizer, style, data_files=None, train_on_input=None):
        self.tokenizer, self.style = tokenizer, style

    def __len__(self):
        return 4

    def __getitem__(self, index):
        turns = [("user", f"Q{index}", True), ("assistant", "Done", False)]
        messages = [SimpleNamespace(role=r, content=[{"type": "text", "content": c}], masked=m) for r, c, m in turns]
        sample = self.tokenizer({"messages": messages})
        tokens = sample["tokens"]
        labels = [-100 if masked else token for token, masked in zip(tokens, sample["mask"])]
        return {
            "aligned": {"tokens": tokens, "labels": labels},
            "shifted": {"tokens": torch.tensor(tokens), "labels": torch.tensor(labels[1:] + [-100])},
            "sliced": {"input_ids": tokens[:-1], "labels": labels[1:]},
            "wrong": {"tokens": tokens, "labels": labels[2:] + [-100] * 2},
            "mixed": {"tokens": tokens, "labels": labels if index else labels[1:] + [-100]},
            "short": {"tokens": tokens, "labels": labels[1:]},
            "unlabelled": {"tokens": tokens},
        }[self.style]
"""


def test_a_users_dataset_of_tokens_and_labels_trains_alike_under_either_shift(qwen):
    write_module("own", OWN)
    train(qwen, f"dataset.data_files={write_rows([chat(f'Q{index}', 'Done') for index in range(4)])}")
    for style in ("aligned", "shifted", "sliced"):
        train(qwen, "dataset=own.Rows", f"dataset.style={style}", f"output_dir={style}")
        assert [line["loss"] for line in steps(style)] == [line["loss"] for line in steps()]


@pytest.mark.parametrize(
    ("style", "cause"),
    [
        ("wrong", "Item 1 of the dataset has labels that are not its tokens."),
        ("mixed", "Item 2 of the dataset has labels that are not its tokens shifted by one"),
        ("short", "equally long"),
        ("unlabelled", "item 1 has the keys tokens"),
    ],
)
def test_labels_that_fit_no_convention_are_refused(style, cause, qwen):
    write_module("own", OWN)
    assert cause in refused("check", *job(qwen, "dataset=own.Rows", f"dataset.style={style}"))


def test_items_that_are_ambiguous_packed_or_pairs():
    def read(*items):
        dataset = hold_out(list(items), 0)[0]
        return dataset.paired, [[(s.tokens.tolist(), s.mask.tolist()) for s in each.sequences] for each in dataset]

    either, shifted = {"tokens": [1, 5, 5], "labels": [-100, 5, -100]}, {"tokens": [1, 2], "labels": [2, -100]}
    assert read(either, shifted) == (False, [[([1, 5, 5], [0, 0, 1])], [([1, 2], [0, 1])]])
    pack = {"tokens": [1, 2, 3, 4], "labels": [1, 2, 3, 4], "seq_lens": [2, 2]}
    assert read(pack) == (False, [[([1, 2], [0, 1]), ([3, 4], [0, 1])]])
    pair = {"chosen_input_ids": [1, 2], "chosen_labels": [-100, 2]}
    pair |= {"rejected_input_ids": [1, 3], "rejected_labels": [-100, 3]}
    assert read(pair) == (True, [[([1, 2], [0, 1]), ([1, 3], [0, 1])]])


def test_the_tokenizer_encodes_as_torchtunes_does(model_of):
    tokenizer, expected = chat_tokenizer(model_of("llama3")), reference(model_of("llama3"))
    assert tokenizer.encode("Turn on") == [*expected.encode("Turn on"), expected.eos_token_id]
    assert tokenizer.decode(tokenizer.encode("Turn on", add_bos=False, add_eos=False)) == "Turn on"
    assert (tokenizer.bos_id, tokenizer.eos_id) == (expected.bos_token_id, expected.eos_token_id)
    tokens, mask = tokenizer.tokenize_messages([user("Q") | {"masked": False}, reply("A")])
    assert (tokens, any(mask[1:])) == (expected_ids(model_of("llama3"), SIDES[0]), False)
