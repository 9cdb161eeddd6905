"""Whole datasets: skipped rows, mixing, the validation split and the token cache."""

import os
import random
from pathlib import Path

import pytest
from chats import load
from helpers import build, chat, write_rows

from tunekit import Example
from tunekit.batch import TokenSequence
from tunekit.data import chat_dataset, chat_tokenizer, hold_out
from tunekit.errors import UserError

pytestmark = pytest.mark.quick

ROWS = [chat(f"question {n}", f"answer {n}", n=n) for n in range(200)]


@pytest.fixture
def qwen(model_of):
    return model_of("qwen2")


def column(examples, name="n"):
    return [example.row[name] for example in examples]


def contents(examples):
    return [[(s.tokens.tolist(), s.mask.tolist()) for s in example.sequences] + [example.row] for example in examples]


def test_skipping_is_opt_in_and_counted(qwen):
    lines = Path(write_rows([*ROWS[:8], {"messages": 1}])).read_text().splitlines()
    Path("data.jsonl").write_text("\n".join([*lines[:6], "{broken", *lines[7:]]))
    with pytest.raises(UserError, match=r"data.jsonl, line 7: not valid JSON.*skip_bad_rows"):
        len(chat_dataset(chat_tokenizer(qwen), data_files="data.jsonl"))
    data = chat_dataset(chat_tokenizer(qwen), data_files="data.jsonl", skip_bad_rows=True)
    assert column(data) == [0, 1, 2, 3, 4, 5, 7]
    [warning] = data.findings.warnings()
    assert warning.startswith("2 rows dropped")
    assert "data.jsonl, lines 7, 9. The first: data.jsonl, line 7: not valid JSON" in warning


def test_rows_keep_their_order_across_batches_of_tokenising(qwen):
    rows = [chat("x " * 3000 * (n % 2), str(n), n=n) for n in range(200)]
    data = load(qwen, rows, {"max_seq_len": 100})
    assert column(data) == list(range(0, 200, 2))
    assert data.place(99) == ("data.jsonl, line", 199)
    assert data.findings.warnings()[0].endswith("lines 2, 4, 6, 8, 10, 12, 14, 16, ...")


def test_datasets_in_a_list_are_mixed_each_with_its_own_settings(qwen):
    write_rows(ROWS[:2], "a.jsonl")
    Path("b.csv").write_text("q,a,n\nQ,A,x\nQ,,y\n")
    first = "{_component_: tunekit.data.chat_dataset, data_files: a.jsonl}"
    second = "{_component_: tunekit.data.chat_dataset, data_files: b.csv, column_map: {prompt: q, completion: a}}"
    data = build(qwen, "~dataset", f"dataset=[{first}, {second}]").data.dataset
    assert column(data) == [0, 1, "x", "y"]
    assert data.place(3) == ("b.csv, line", 3)
    assert data.findings.shapes == {"messages": 2, "prompt and completion": 2}


def test_a_list_of_the_users_own_examples_is_a_dataset():
    examples = [Example([TokenSequence([1, n], [0, 1])], {"n": n}) for n in range(50)]
    train, val = hold_out(examples, 0.3)
    assert 5 < len(val) < 25
    assert sorted(column(train) + column(val)) == list(range(50))
    with pytest.raises(UserError, match="item 1 has the keys text"):
        len(hold_out([{"text": "a"}])[0])


def test_the_split_depends_on_each_row_alone(qwen, model_of):
    train, val = map(column, hold_out(load(qwen, ROWS), 0.2))
    assert sorted(train + val) == list(range(200))
    assert 25 < len(val) < 55
    fewer = random.Random(0).sample(ROWS[:150], 150)
    assert sorted(column(hold_out(load(model_of("llama3"), fewer), 0.2)[1])) == [n for n in val if n < 150]
    assert set(column(hold_out(load(qwen, ROWS), 0.1)[1])) < set(val)


def test_duplicates_stay_on_one_side_whatever_their_shape(qwen):
    copies = [{"prompt": f"question {n}", "completion": f"answer {n}", "n": n} for n in range(200)]
    train, val = map(column, hold_out(load(qwen, ROWS + copies), 0.3))
    assert val
    assert set(train).isdisjoint(val)


def test_groups_stay_on_one_side_even_when_a_duplicate_links_two(qwen):
    rows = [row | {"user": row["n"] // 4} for row in ROWS]
    rows += [row | {"user": f"other {row['n']}"} for row in ROWS[::4]]
    train, val = hold_out(load(qwen, rows, group_column="User"), 0.3)
    assert len(val) > 25
    assert set(column(train, "user")).isdisjoint(column(val, "user"))
    assert set(column(train)).isdisjoint(column(val))


def test_a_second_run_reads_the_cache(qwen, capsys):
    first = contents(load(qwen, ROWS[:3]))
    assert "Tokenised 3 rows" in capsys.readouterr().err
    assert contents(load(qwen, ROWS[:3], {"start_date": "2020-01-01"})) == first  # Qwen prints no date
    assert "Tokenised" not in capsys.readouterr().err


def test_the_cache_is_rebuilt_when_anything_under_the_same_path_changes(model_of):
    folder, row = Path("model"), chat("a b", "the answer", "c", "d")
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((model_of("qwen2") / name).read_bytes())
    seen = []

    def assert_new(row=row, tokenizer=None, **options):
        sequences = contents(load(folder, [row], tokenizer, **options))[0][:-1]
        assert sequences not in seen
        seen.append(sequences)

    assert_new()
    assert_new(chat("a c", "the answer", "c", "d"))
    assert_new(train_on_input=True)
    assert_new(last_reply_only=True)
    assert_new(new_system_prompt="S")
    assert_new(tokenizer={"max_seq_len": len(seen[0][0][0]) - 1})
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ x }}{{ m.content + eos_token }}{% endfor %}")
    assert_new()
    assert_new(tokenizer={"chat_template_kwargs": {"x": "!"}})
    (folder / "tokenizer.json").write_bytes((model_of("llama3") / "tokenizer.json").read_bytes())
    assert_new()


@pytest.mark.parametrize("name", ["examples.bin", "entries.bin", "offsets.bin", "findings.json"])
def test_a_damaged_cache_is_rebuilt(qwen, name):
    expected = contents(load(qwen, ROWS[:3]))
    for damage in (lambda data: data[:-9], lambda data: b"", lambda data: b'{"other": 1}'):
        [path] = Path(".cache").rglob(name)
        path.write_bytes(damage(path.read_bytes()))
        assert contents(load(qwen, ROWS[:3])) == expected


def test_only_its_own_unused_entries_are_removed(qwen):
    len(load(qwen, ROWS[:1]))
    [used] = (root := Path(".cache/tokens")).iterdir()
    for folder in (stale := root / f"v1-{'0' * 32}", foreign := root / "v2-notes", used):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, 0))
    len(load(qwen, ROWS[:1]))
    len(load(qwen, ROWS[:2]))
    assert [folder.exists() for folder in (stale, foreign, used)] == [False, True, True]


def test_a_cache_that_cannot_be_written_names_the_variable(qwen):
    Path(".cache").touch()
    with pytest.raises(UserError, match="Set TUNEKIT_CACHE"):
        len(load(qwen, ROWS[:1]))
