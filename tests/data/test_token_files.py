"""Token files: making them, reading them and their order."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, refused, write_rows
from transformers import PreTrainedTokenizerFast

from tunekit import UserError
from tunekit.data import Loader, chat_tokenizer, hold_out, token_files
from tunekit.data.datasets.token_chunks import TokenFiles
from tunekit.data.steps.order import shuffled

pytestmark = pytest.mark.quick

TEXTS = [f"Document {n} says " + "more " * n for n in range(12)]


@pytest.fixture
def tokenizer(model_of):
    return chat_tokenizer(model_of("llama3"))


def chunks(dataset):
    return [example.sequences[0].tokens.tolist() for example in dataset]


def test_tokenize_writes_what_transformers_encodes(model_of):
    model, data = model_of("llama3"), write_rows([{"text": text} for text in (*TEXTS, " ")])
    result = cli("tokenize", data, "--tokenizer", model, "--output", "ids", "--file-tokens", 100, "--eos-token-id", 7)
    files = [np.load(path) for path in sorted(Path("ids").iterdir())]
    expected = [each for ids in PreTrainedTokenizerFast.from_pretrained(model)(TEXTS).input_ids for each in (*ids, 7)]
    assert np.concatenate(files).tolist() == expected
    assert all(len(ids) >= 100 and ids[-1] == 7 and ids.dtype == np.uint16 for ids in files[:-1])
    assert f"{len(expected)} tokens of 12 documents in {len(files)} file" in result.stdout
    assert len(files) > 2
    assert "1 row(s) had no text" in result.stdout
    assert "never overwrites" in refused("tokenize", data, "--tokenizer", model, "--output", "ids")
    assert "--column names" in refused("tokenize", data, "--tokenizer", model, "--output", "other", "--column", "body")
    assert not Path("other").exists()


def test_each_file_is_cut_on_its_own_whatever_its_form(tokenizer):
    Path("ids").mkdir()
    np.arange(11, dtype=np.uint16).tofile("ids/a.npy")
    np.save("ids/b.npy", np.arange(100, 109).reshape(3, 3))
    np.save("ids/c.npy", np.arange(3, dtype=np.uint32))
    Path("ids/d.npy").touch()
    np.save("ids/e.npy", np.arange(200, 204, dtype=">u2"))
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [100, 101, 102, 103], [104, 105, 106, 107], [200, 201, 202, 203]]
    forms = [
        token_files(tokenizer, paths=each, sequence_length=4)
        for each in ("ids", "ids/*.npy", ["ids/[ab]*", "ids/e.npy"])
    ]
    assert all(chunks(each) == expected for each in forms)
    assert len({each.fingerprint() for each in forms}) == 1
    assert forms[0].place(3) == ("ids/b.npy, chunk", 2)
    assert forms[0][0].target_count == 3
    np.arange(4, dtype=np.uint32).tofile("wide.bin")
    assert chunks(token_files(tokenizer, paths="wide.bin", sequence_length=4, dtype="uint32")) == expected[:1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x01\x00\x02", "cut short"),
        (b'{"text": "Some words"}\n' * 10, "it holds text"),
        ('{"text": "Несколько слов"}\n'.encode() * 10, "it holds text"),
        (gzip.compress(bytes(100), mtime=0), "compressed"),
        (b"\x93NUMPY\x01", "not a token file"),
        (bytes(6), "the longest has 3"),
        (np.array([1, 2, 9999, 4], np.uint16).tobytes(), "bad.npy holds the id 9999 at position 2"),
    ],
)
def test_a_bad_file_is_named_before_training(tokenizer, content, message):
    Path("bad.npy").write_bytes(content)
    with pytest.raises(UserError, match=message):
        token_files(tokenizer, paths="bad.npy", sequence_length=4).entries  # noqa: B018


def test_a_large_vocabulary_leaves_the_size_of_bare_ids_to_be_said():
    np.arange(8, dtype=np.uint32).tofile("bare.npy")
    with pytest.raises(UserError, match="uint32"):
        len(TokenFiles("bare.npy", 4, None, 150_000))
    assert len(TokenFiles("bare.npy", 4, "uint32", 150_000)) == 2


def test_an_id_deep_in_a_file_is_named_when_it_is_read(tokenizer):
    np.save("deep.npy", np.where(np.arange(200_000) == 100_001, -1, 5))
    dataset = token_files(tokenizer, paths="deep.npy", sequence_length=100)
    assert dataset.entries["tokens"].tolist() == [100]
    with pytest.raises(UserError, match=r"deep\.npy holds the id -1 at position 100,001"):
        dataset[1000]
    with pytest.raises(UserError, match="evaluators"):
        hold_out(dataset, 0.1)


@pytest.mark.parametrize("count", [1, 2, 3, 17, 256, 1000, 4097])
def test_the_order_is_a_permutation(count):
    assert sorted(shuffled(np.arange(count), count, np.random.RandomState(count))) == list(range(count))


def test_the_order_is_well_mixed_and_never_changes():
    order = shuffled(np.arange(100_000), 100_000, np.random.RandomState(0)).astype(float)
    assert abs(np.corrcoef(order, np.arange(100_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01
    assert order[:3].tolist() == [24328, 79660, 27163]


def test_an_epoch_has_each_chunk_once_and_a_single_pass_ends_with_the_data(tokenizer):
    np.save("ids.npy", np.arange(46))
    dataset = token_files(tokenizer, paths="ids.npy", sequence_length=2)
    steps = [[first for first, _ in chunks(step)] for step in Loader(dataset, 5, epochs=2, seed=1)]
    first, second = ([each for step in part for each in step] for part in (steps[:5], steps[5:]))
    assert sorted(first) == sorted(second) == list(range(0, 46, 2))
    assert sorted(first) != first != second
    assert list(map(len, Loader(dataset, 5, max_steps=99, drop_last=True, one_pass=True))) == [5] * 4


def test_200_billion_tokens_take_no_memory_for_each_chunk(tokenizer):
    with Path("sparse.npy").open("wb") as file:
        file.truncate(2 * 10**9)
    tracemalloc.start()
    loader = Loader(token_files(tokenizer, paths=["sparse.npy"] * 200, sequence_length=2048), 8)
    assert len(loader.dataset) == 10**9 // 2048 * 200
    assert len(loader[len(loader) - 1]) == 8
    assert tracemalloc.get_traced_memory()[1] < 5e6
    tracemalloc.stop()
