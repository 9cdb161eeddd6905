"""Olive recipes through `tunekit import`, and the text joining and schedules that they need."""

import copy
import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from helpers import cli, read_lines, refused, steps, write_rows

from tunekit import UserError, instantiate, load_config
from tunekit.data import chat_tokenizer, text_dataset

ROWS = [
    {"text": f"### Human: Is {n} odd?### Assistant: {'Yes' if n % 2 else 'No'}, {'so ' * n}it is."} for n in range(60)
]
RECIPE = {
    "input_model": {"type": "HfModel", "model_path": "acme/base"},
    "systems": {"box": {"type": "LocalSystem", "accelerators": [{"execution_providers": ["CUDAExecutionProvider"]}]}},
    "data_configs": [
        {
            "name": name,
            "type": "HuggingfaceContainer",
            "load_dataset_config": {"data_name": "acme/talk", "split": split},
        }
        for name, split in (("most", "train[:40]"), ("rest", "train[40:60]"))
    ],
    "passes": {
        "tune": {
            "type": "DoRA",
            "train_data_config": "most",
            "eval_data_config": "rest",
            "torch_dtype": "float16",
            "training_args": {"per_device_train_batch_size": 4, "max_steps": 90, "logging_steps": 2.0},
        },
        "convert": {"type": "OnnxConversion", "use_dynamo_exporter": True, "torch_dtype": "float16"},
        "fuse": {"type": "OrtTransformersOptimization", "model_type": "gpt2", "float16": True, "keep_io_types": False},
        "extract": {"type": "ExtractAdapters", "adapter_type": "dora"},
        "describe": {"type": "ModelBuilder", "metadata_only": True, "precision": "fp16"},
    },
    "host": "box",
    "target": "box",
    "output_dir": "result",
}


def write_recipe(changes=None, encoding="utf-8"):
    """`changes` maps dotted keys to values, and None removes the key."""
    recipe = copy.deepcopy(RECIPE)
    for path, value in (changes or {}).items():
        *parents, last = path.split(".")
        node = recipe
        for part in parents:
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node.pop(last) if value is None else node.update({last: value})
    Path("olive.json").write_text(json.dumps(recipe, indent="\t"), encoding)
    return "import", "olive.json", "--output", "native.yaml"


def imported(changes=None):
    result = cli(*write_recipe(changes))
    assert result.exit_code == 0, result.output
    return load_config("native.yaml"), result.stderr


def test_olives_defaults():
    cfg, notes = imported()
    assert not notes
    assert cfg.model.pick("lora_rank", "lora_alpha", "lora_dropout", "use_dora", "lora_attn_modules") == {
        "lora_rank": 64,
        "lora_alpha": 16,
        "lora_dropout": 0.05,
        "use_dora": True,
        "lora_attn_modules": ["q_proj", "v_proj"],
    }
    assert not cfg.model.apply_lora_to_mlp
    assert (cfg.optimizer.lr, cfg.optimizer.weight_decay, cfg.lr_scheduler, cfg.clip_grad_norm) == (2e-4, 0, None, 1)
    assert (cfg.global_batch_size, cfg.max_steps, cfg.run_val_every_n_steps, cfg.seed) == (4, 90, 2, 42)
    assert (cfg.device, cfg.dtype, cfg.enable_activation_checkpointing) == ("cuda", "fp16", True)
    assert (cfg.dataset.block_size, cfg.dataset_val.source, cfg.dataset_val.split) == (
        1024,
        "acme/talk",
        "train[40:60]",
    )


def test_it_runs_from_training_to_onnx_runtime(model_of):
    command = shlex.split(cli(*write_recipe(encoding="utf-16")).stdout.splitlines()[-1])
    overrides = [f"base_model={model_of('llama3')}", f"dataset.source={write_rows(ROWS)}", "device=cpu"]
    result = cli(*command[1:], *overrides, "batch_size=1", "max_steps=3")
    assert result.exit_code == 0, result.output
    assert [step["tokens"] for step in steps("result")] == [1024] * 3
    assert [line["step"] for line in read_lines("result/metrics.jsonl") if "val_loss" in line] == [0, 2, 3]
    record = json.loads(Path("result/onnx/export.json").read_text())
    assert (record["dtype"], record["runtime"]) == ("fp16", "onnxruntime-genai")
    assert Path("result/onnx/adapter_weights.onnx_adapter").is_file()


def test_text_is_joined_as_olive_does(model_of):
    text = {"max_seq_len": 50, "text_cols": ["text", "tail"]}
    imported({"data_configs.0.pre_process_data_config": text})
    rows = [row | {"tail": "${end}"} for row in ROWS]
    cfg = load_config("native.yaml", [f"dataset.source={write_rows(rows)}"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_of("llama3"))
    stream = []
    for row in rows[:40]:
        for piece in (f"{tokenizer.bos_token} {row['text']} {row['tail']} {tokenizer.eos_token}", "\n\n"):
            stream += tokenizer.encode(piece, add_special_tokens=False)
    blocks = [each.sequences[0] for each in instantiate(cfg.dataset, chat_tokenizer(model_of("llama3")))]
    assert [each.tokens.tolist() for each in blocks] == [stream[n : n + 50] for n in range(0, len(stream) - 49, 50)]
    assert all(each.mask[1:].all() for each in blocks)


def test_rows_on_their_own_and_too_little_text(model_of):
    tokenizer, path = chat_tokenizer(model_of("qwen2")), write_rows([{"text": "a"}, {"text": None}, *ROWS[50:]])
    rows = text_dataset(tokenizer, data_files=path, join=False, block_size=20, max_blocks=3)
    assert [each.token_count for each in rows] == [2, 20, 20]
    assert (rows.findings.count("cut"), rows.findings.count("dropped"), rows.place(1)[1]) == (2, 1, 3)
    with pytest.raises(UserError, match="too few for one block of 9,000"):
        len(text_dataset(tokenizer, data_files=path, block_size=9000))
    with pytest.raises(UserError, match=r"line 1.*'body'"):
        len(text_dataset(tokenizer, data_files=path, column_map={"text": "body"}))


def test_qlora_adapts_every_projection_and_lora_may_stop_before_onnx():
    later = {f"passes.{name}": None for name in ("convert", "fuse", "extract", "describe")}
    cfg, notes = imported({"passes.tune.type": "qlora", "passes.tune.double_quant": False, **later})
    assert (cfg.model.quantize_base, cfg.model.apply_lora_to_mlp, len(cfg.model.lora_attn_modules)) == (True, True, 4)
    assert (cfg.export, cfg.model.use_dora) == ([], False)
    assert "passes.tune.double_quant" in notes
    assert "passes.tune.double_quant" in Path("native.yaml").read_text()


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup"])
def test_schedules_equal_those_of_transformers(name):
    cfg, _ = imported({"passes.tune.training_args.lr_scheduler_type": name})
    optimizers = [torch.optim.SGD([torch.ones(1)], 1.0) for _ in range(2)]
    ours = instantiate(cfg.lr_scheduler, optimizers[0], num_training_steps=70)
    theirs = transformers.get_scheduler(name, optimizers[1], 3, 70)  # 3% of 70, rounded up
    assert list(map(ours.lr_lambdas[0], range(70))) == pytest.approx(list(map(theirs.lr_lambdas[0], range(70))))


def test_settings_that_others_override_are_named():
    changes = {
        "passes.tune.lora_alpha": 9,
        "passes.tune.training_args.eval_steps": 5,
        "data_configs.0.pre_process_data_config": {"text_cols": "a", "text_template": "{b}"},
        "passes.convert.merge_adapter_weights": True,
    }
    cfg, notes = imported(changes | {"passes.tune.alpha": 4, "passes.tune.eval_data_config": None})
    assert all(name in notes for name in ("lora_alpha", "eval_steps", "text_cols", "passes.extract"))
    assert (cfg.model.lora_alpha, cfg.export[0].merge) == (4, True)


def test_a_host_without_accelerators_trains_on_what_there_is():
    cfg, _ = imported({"systems.box.accelerators": None})
    assert (cfg.device, cfg.export[0].provider) == ("auto", "cpu")
    assert "tunekit import olive.json" in refused("validate", "olive.json")


def test_a_fault_of_the_evaluation_data_names_its_key(model_of):
    imported()
    overrides = [f"base_model={model_of('llama3')}", f"dataset.source={write_rows(ROWS[:40], 'dataset.jsonl')}"]
    message = refused("check", "lora_single_device", "--config", "native.yaml", *overrides)
    assert "dataset_val.split: train[40:60] selects none" in message


def test_users_text_stays_text():
    cfg, _ = imported({"output_dir": "${oc.env:HOME}", "data_configs.0.pre_process_data_config.joiner": "${x}\n# y"})
    assert (cfg.output_dir, cfg.dataset.separator) == ("${oc.env:HOME}", "${x}\n# y")


def test_everything_unsupported_is_named_at_once():
    changes = {
        "passes.shrink": {"type": "OnnxQuantization"},
        "passes.tune.modules_to_save": ["lm_head"],
        "passes.tune.target_modules": ["up_proj"],
        "passes.tune.training_args.label_smoothing_factor": 0.1,
        "passes.tune.lora_dropout": 2,
        "passes.fuse.use_gqa": True,
        "passes.describe.metadata_only": False,
        "systems.box.type": "Docker",
        "evaluator": "mine",
    }
    message = refused(*write_recipe(changes | {"data_configs.1.pre_process_data_config.strategy": "join-random"}))
    assert all(name in message for name in [*changes, "OnnxQuantization", "join-random"])
    assert not Path("native.yaml").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"passes.tune": None}, "nothing is trained"),
        ({"passes.convert": None}, "needs an OnnxConversion"),
        ({"passes.again": {"type": "lora"}}, "out of order"),
        ({"passes.tune.r": "many"}, "passes.tune.r"),
        ({"passes.tune.r": 0}, "passes.tune.r"),
        ({"passes.tune.alpah": 8}, "Did you mean 'alpha'"),
        ({"passes.extract.adapter_type": "lora"}, "supports only dora"),
        ({"data_configs.1.name": "most", "passes.tune.eval_data_config": "most"}, "several entries of one name"),
        ({"passes.tune.train_data_config": "other"}, "no entry of data_configs"),
        ({"passes": []}, "passes must be an object"),
        ({"input_model.model_path": None}, "input_model.model_path is missing"),
        ({"target": "cloud"}, "target is 'cloud'"),
        ({"input_model": None, "passes": None}, "not an Olive recipe"),
    ],
)
def test_faults(changes, message):
    assert message in refused(*write_recipe(changes))


def test_an_existing_config_is_kept():
    Path("native.yaml").write_text("mine")
    assert "--force" in refused(*write_recipe())
    assert Path("native.yaml").read_text() == "mine"
    assert "another name" in refused("import", "olive.json", "--output", "olive.json", "--force")
    assert cli(*write_recipe(), "--force").exit_code == 0
