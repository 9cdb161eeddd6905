"""Paddle's auto-tuner files through `tunekit import`, and the src and tgt rows that they train on."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import chat, cli, process, refused, steps, write_rows

from tunekit import UserError, load_config
from tunekit.autotune.space import candidates
from tunekit.config.search import Search
from tunekit.data import chat_dataset, chat_tokenizer

FILE = "./settings/lora.json"
TUNER = {
    **dict.fromkeys(("dp_degree", "sharding_degree", "sharding_stage", "micro_batch_size"), "auto"),
    **dict.fromkeys(("use_recompute", "recompute_granularity"), "auto"),
    "mp_degree": [1],
    "mode": "LoRA",
    "need_baseline": True,
    "schedule_prior": ["pp2", "mp2"],
    "max_search_time": 600,
    "metric_cfg": {"name": "interval_samples_per_second", "OptimizationDirection": "Maximize"},
    "model_cfg": {"global_batch_size": 8, "hidden_size": 64, "num_layers": 5},
    "run_cmd": {
        "sharding_stage": [FILE, "sharding", "stage"],
        "search_stage": {"steps": [FILE, "max_steps", 5]},
        "run_best_stage": {"steps": [FILE, "max_steps", 4]},
    },
}
PARAMETERS = {
    "model_name_or_path": "acme/base",
    "dataset_name_or_path": "./rows/",
    "output_dir": "out",
    "lora": True,
    "max_steps": 5,
    "learning_rate": 0.002,
    "warmup_steps": 2,
    "src_length": 30,
    "max_length": 200,
    "per_device_train_batch_size": 1,
    "sharding": "stage2",
    "benchmark": 1,
}
ROWS = [{"src": "Tell me " + "more " * (n * 7 % 23), "tgt": "It is " + "so " * (n % 5)} for n in range(20)]


def write_files(tuner=None, parameters=None):
    """A change to None removes the key."""
    Path("settings").mkdir(exist_ok=True)
    Path(FILE).write_text(json.dumps(PARAMETERS | (parameters or {})))
    Path("settings/tuner.json").write_text(json.dumps(TUNER | (tuner or {})))
    return "import", "settings/tuner.json", "--output", "native.yaml", "--force"


def imported(*arguments):
    result = cli(*arguments)
    assert result.exit_code == 0, result.output
    return load_config("native.yaml"), result.stderr


def test_both_files_are_carried_over():
    cfg, notes = imported(*write_files())
    assert (cfg.base_model, cfg.dataset.data_files, cfg.global_batch_size) == ("acme/base", "./rows/train.json", 8)
    assert (cfg.dataset.max_prompt_tokens, cfg.tokenizer.max_seq_len, cfg.max_steps) == (30, 200, 4)
    assert (cfg.model.lora_rank, cfg.model.lora_alpha, len(cfg.model.lora_attn_modules)) == (8, 16, 4)
    search = Search(**cfg.to_dict()["autotune"])
    assert [len(candidates(search, count, count, 8)) for count in (1, 2, 4, 8)] == [16, 48, 56, 40]
    assert (search.schedule_prior, search.max_search_time, search.run_best) == (["mp2", "pp2"], 600, True)
    for said in ("per_device_train_batch_size", "benchmark", "mode", "search_stage", "num_layers 5", "the model wins"):
        assert said in notes
    assert "Convert it first" in refused("validate", "settings/tuner.json")


@pytest.mark.parametrize(
    ("changes", "key", "expected"),
    [
        ({"sharding_degree": {"min": 2, "max": 4}}, "shard", {"min": 2, "max": 4}),
        ({"micro_batch_size": None}, "micro_batch_size", [1]),
        ({"use_recompute": None}, "recompute", ["none"]),
        ({"use_recompute": True, "recompute_granularity": ["full", "core_attn"]}, "recompute", ["product", "layer"]),
        ({"recompute_granularity": "full_attn"}, "recompute", ["none", "attention"]),
        ({"metric_cfg": {"name": "interval_runtime"}}, "direction", "minimize"),
    ],
)
def test_the_forms_of_a_setting(changes, key, expected):
    assert imported(*write_files(changes))[0].to_dict()["autotune"][key] == expected


def test_full_fine_tuning_with_validation():
    changes = {"lora": False, "do_eval": True, "evaluation_strategy": "steps", "eval_steps": 7, "bf16": True}
    assert "full_distributed" in cli(*write_files(parameters=changes)).stdout
    cfg = load_config("native.yaml")
    assert (cfg.dataset_val.data_files, cfg.run_val_every_n_steps, cfg.dtype) == ("./rows/dev.json", 7, "bf16")


def test_the_model_wins(model_of):
    _, notes = imported(*write_files(parameters={"model_name_or_path": str(model_of("qwen2"))}))
    assert "the model wins: num_layers is 2, not 5." in notes
    _, notes = imported(*write_files(parameters={"model_name_or_path": "facebook/llama-13b"}))
    assert "hidden_size is 5120, not 64; num_layers is 40, not 5" in notes


def test_a_renamed_or_absent_file_of_parameters():
    arguments = write_files()
    renamed = Path(FILE).rename("settings/my_lora.json")
    cfg, notes = imported(*arguments)
    assert (cfg.optimizer.lr, "my_lora.json" in notes) == (0.002, True)
    renamed.unlink()
    cfg, notes = imported(*arguments)
    assert f"defaults, because {FILE}" in notes
    assert (cfg.optimizer.lr, cfg.global_batch_size, cfg.model.lora_rank) == (5e-5, 8, 8)


@pytest.mark.parametrize(
    ("tuner", "parameters", "message"),
    [
        ({"task_limt": 4}, {}, "task_limt is not supported. Did you mean 'task_limit'?"),
        ({}, {"prefix_tuning": True}, "lora.json.prefix_tuning is not supported"),
        ({"model_cfg": {}}, {}, "model_cfg.global_batch_size is missing"),
        ({"metric_cfg": {"name": "mfu"}}, {}, "metric_cfg.name is 'mfu'"),
        ({"invalid_strategy": ["ep2"]}, {}, "'ep2' is not a term"),
        ({"dp_degree": "all"}, {}, "dp_degree: 'all' is not allowed. Choose from: auto"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(tuner, parameters, message):
    assert message in refused(*write_files(tuner, parameters)).replace(" in 'ep2'", "")
    assert not Path("native.yaml").exists()


def test_the_imported_config_searches_on_two_processes_and_trains(model_of, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("rows").mkdir()
    write_rows(ROWS, "rows/train.json")
    imported(*write_files({"task_limit": 2}, {"model_name_or_path": str(model_of("llama2"))}))
    inputs = {path: path.read_bytes() for path in (*Path("settings").iterdir(), Path("native.yaml"))}
    flags = ["--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    result = process("autotune", *flags, "lora_distributed", "--config", "native.yaml", "device=cpu")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("48 candidate(s)") == 1

    rows = list(csv.DictReader(Path("out/history.csv").read_text().splitlines()))
    assert [(row["outcome"], row["shard"], row["shard_stage"]) for row in rows] == [("ok", "2", "3")] * 2
    assert float(rows[0]["samples_per_second"]) >= float(rows[1]["samples_per_second"])
    assert load_config("out/config.yaml").plan.microbatch_tokens == int(rows[0]["microbatch_tokens"])
    assert [line["lr"] for line in steps()] == pytest.approx([0, 0.001, 0.002, 0.001])
    assert Path("out/adapter/adapter_model.safetensors").is_file()
    assert all(path.read_bytes() == before for path, before in inputs.items())


def sequences(model, rows, **options):
    data = chat_dataset(
        chat_tokenizer(model, max_seq_len=options.pop("limit", None)), data_files=write_rows(rows), **options
    )
    return [(each.tokens.tolist(), each.mask.tolist()) for example in data for each in example.sequences]


def test_src_and_tgt_are_a_chat(model_of):
    rows = [{"src": "Which?", "tgt": "That"}, {"src": ["One?", "Two?"], "tgt": ["Yes", "No"]}]
    same = [chat("Which?", "That"), chat("One?", "Yes", "Two?", "No")]
    assert sequences(model_of("qwen2"), rows) == sequences(model_of("qwen2"), same)
    for row, message in (
        ({"src": ["a", "b"], "tgt": "c"}, "'src' has 2 round"),
        ({"src": "a", "tgt": None}, "is null"),
    ):
        with pytest.raises(UserError, match=message):
            sequences(model_of("qwen2"), [row])


def test_a_prompt_keeps_its_end_inside_the_template(model_of):
    cut = sequences(model_of("qwen2"), [chat("1234567", "123456"), chat("12", "1")], max_prompt_tokens=3)
    assert cut == sequences(model_of("qwen2"), [chat("567", "123456"), chat("12", "1")])


def test_a_base_model_learns_src_and_tgt_as_they_stand(model_of):
    base = shutil.copytree(model_of("llama2"), Path("base"))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    words = chat_tokenizer(base).vocabulary
    rows, bos, eos = [{"src": "Turn on the kitch", "tgt": "en light, please"}], words.id_of("<s>"), words.id_of("</s>")
    src, tgt = (each.ids for each in words.encode(list(rows[0].values())))

    assert sequences(base, rows) == [([bos, *src, *tgt, eos], [False] * (1 + len(src)) + [True] * (len(tgt) + 1))]
    assert sequences(base, rows, limit=len(src) + 3)[0][0] == [bos, *src, *tgt[:2]]
    assert sequences(base, rows, max_prompt_tokens=2)[0][0] == [bos, *src[-2:], *tgt, eos]
