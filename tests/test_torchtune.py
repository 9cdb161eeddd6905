"""torchtune's configs: each key is honoured, reported as having no effect, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import cli, refused, steps

from tunekit import load_config
from tunekit.config.node import leaves

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
CONFIG = {
    "output_dir": "tuned",
    "device": "cuda",
    "dtype": "bf16",
    "seed": None,
    "shuffle": True,
    "epochs": 1,
    "max_steps_per_epoch": None,
    "batch_size": 2,
    "gradient_accumulation_steps": 2,
    "compile": False,
    "enable_activation_checkpointing": False,
    "enable_activation_offloading": False,
    "resume_from_checkpoint": False,
    "log_every_n_steps": 1,
    "log_peak_memory_stats": False,
    "checkpointer": {
        "_component_": "torchtune.training.FullModelHFCheckpointer",
        "checkpoint_dir": "./base",
        "checkpoint_files": SHARDS,
        "model_type": "QWEN2",
        "output_dir": "${output_dir}",
        "recipe_checkpoint": None,
    },
    "model": {
        "_component_": "torchtune.models.qwen2_5.lora_qwen2_5_3b",
        "lora_attn_modules": ["q_proj", "v_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": 4,
        "lora_alpha": 8,
        "lora_dropout": 0.0,
    },
    "tokenizer": {
        "_component_": "torchtune.models.qwen2_5.qwen2_5_tokenizer",
        "path": "./base/vocab.json",
        "merges_file": "./base/merges.txt",
        "max_seq_len": None,
    },
    "dataset": {
        "_component_": "torchtune.datasets.chat_dataset",
        "source": "json",
        "data_files": "./chats.json",
        "split": "train",
        "conversation_column": "conversations",
        "conversation_style": "sharegpt",
        "train_on_input": False,
        "packed": False,
    },
    "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
    "optimizer": {"_component_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0.01, "fused": True},
    "lr_scheduler": {
        "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
        "num_warmup_steps": 10,
    },
    "metric_logger": {"_component_": "torchtune.training.metric_logging.WandBLogger", "project": "mine"},
    "profiler": {
        "_component_": "torchtune.training.setup_torch_profiler",
        "enabled": False,
        "output_dir": "${output_dir}/profiling_outputs",
        **dict.fromkeys(("cpu", "cuda", "record_shapes"), True),
        **dict.fromkeys(("profile_memory", "with_stack", "with_flops"), False),
        **{"wait_steps": 3, "warmup_steps": 2, "active_steps": 2, "num_cycles": 1},
    },
}
NO_EFFECT = {"checkpointer.model_type": "LLAMA3", "dataset.conversation_style": "openai"}
REFUSED = {"checkpointer.recipe_checkpoint": "state.pt"}
OTHER_VALUES = {"dtype": "fp32", "device": "cpu", "model.lora_attn_modules": "k_proj"}
COMPONENTS = {
    "checkpointer": "tunekit.checkpoint.HFCheckpointer",
    "model": "tunekit.models.lora_decoder",
    "tokenizer": "tunekit.data.chat_tokenizer",
    "dataset": "tunekit.data.chat_dataset",
    "loss": "tunekit.losses.ChunkedCrossEntropy",
    "optimizer": "torch.optim.AdamW",
    "lr_scheduler": "tunekit.optim.cosine_with_warmup",
    "metric_logger": "tunekit.training.WandBLogger",
    "profiler": "tunekit.training.Profiler",
}


@pytest.fixture(autouse=True)
def _config(_isolated):
    Path("tune.yaml").write_text(yaml.safe_dump(CONFIG))


def flat(values):
    return {".".join(map(str, keys)): value for keys, value in leaves(values)}


def native(*overrides):
    return load_config("tune.yaml", ["seed=1", "start_date=2026-01-31", *overrides]).to_dict()


def changes(override):
    before = flat(native())
    return {key: value for key, value in flat(native(override)).items() if key not in before or value != before[key]}


def another(key, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return OTHER_VALUES.get(key.rstrip(".012"), "other")
    return 0.5 if isinstance(value, float) else 7


@pytest.mark.parametrize(("key", "value"), flat(CONFIG).items())
def test_each_key_is_honoured_reported_or_refused(key, value):
    if key.endswith("._component_"):
        assert flat(native())[key] == COMPONENTS[key.partition(".")[0]]
        assert f"{key}: tunekit does not support" in refused("validate", "tune.yaml", f"{key}=torchtune.other")
    elif key in NO_EFFECT | REFUSED:
        assert key in cli("validate", "tune.yaml").stderr.partition("no effect")[2]
        if key in REFUSED:
            assert f"{key}: tunekit does not support" in refused("validate", "tune.yaml", f"{key}={REFUSED[key]}")
        else:
            assert changes(f"{key}={NO_EFFECT[key]}") == {}
    else:
        new = another(key, value)
        expected = {key: new}
        if key == "checkpointer.checkpoint_dir":
            expected = dict.fromkeys(("model.source", "checkpointer.source"), str(Path.cwd() / new))
        elif key in ("batch_size", "gradient_accumulation_steps"):
            expected["global_batch_size"] = 2 * new
        assert changes(f"{key}={new}") == expected


def test_it_trains_and_its_saved_config_is_native(model_of):
    shutil.copytree(model_of("qwen2"), "base")
    Path("base/tokenizer.json").unlink()
    turns = [[{"from": "human", "value": f"Count {n}"}, {"from": "gpt", "value": str(n + 1)}] for n in range(9)]
    Path("chats.json").write_text(json.dumps([{"conversations": each} for each in turns]))

    result = cli("run", "lora_finetune_single_device", "--config", "tune.yaml", "device=cpu")
    assert result.exit_code == 0, result.output
    assert [step["lr"] for step in steps("tuned")] == pytest.approx([0, 0.001, 0.002])
    adapter = json.loads(Path("tuned/adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"], len(adapter["target_modules"])) == (4, 8, 6)
    assert list(Path("tuned").rglob("*.wandb"))

    saved = ["--config", "tuned/config.yaml", "output_dir=again", "metric_logger=null"]
    assert "torchtune" not in cli("run", "lora_single_device", *saved).stderr
    assert [step["loss"] for step in steps("again")] == [step["loss"] for step in steps("tuned")]
    assert Path("again/model/config.json").is_file()


def test_left_out_keys_take_torchtunes_defaults():
    config = native("~gradient_accumulation_steps", "~metric_logger.project", "~profiler.enabled")
    assert (config["global_batch_size"], config["val_fraction"]) == (2, 0)
    assert (config["metric_logger"]["project"], config["profiler"]["enabled"]) == ("torchtune", False)


def test_shards_may_be_named_by_a_pattern():
    pattern = "{filename_format: 'model-{}-of-{}.safetensors', max_filename: 00002}"
    assert native(f"checkpointer.checkpoint_files={pattern}")["checkpointer"]["checkpoint_files"] == SHARDS


def test_the_disk_logger_leaves_only_metrics_jsonl():
    disk = "{_component_: torchtune.training.metric_logging.DiskLogger, log_dir: logs}"
    assert native(f"metric_logger={disk}")["metric_logger"] is None
    assert native(f"metric_logger=[{disk}]")["metric_logger"] == []
    assert "metric_logger.log_dir" in cli("validate", "tune.yaml", f"metric_logger={disk}").stderr


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("tokenizer.prompt_template=x", "tokenizer.prompt_template: tunekit does not support"),
        ("model=torchtune.models.qwen2_5.qwen2_5_3b", "Did you mean 'torchtune.models.qwen2_5.lora_qwen2_5_3b'?"),
        ("dataset=torchtune.datasets.alpaca_dataset", "does not support torchtune.datasets.alpaca_dataset"),
        ("tokenizer.prompt_template=torchtune.data.ChatMLTemplate", "tokenizer.prompt_template: tunekit does not"),
        ("custom_sharded_layers=[output]", "custom_sharded_layers: tunekit does not support"),
        ("metric_logger=torchtune.training.metric_logging.DiskLogger", "Unknown key 'metric_logger.project'"),
        ("model.lora_rnak=4", "Did you mean 'lora_rank'?"),
        ("epoch=2", "Did you mean 'epochs'?"),
        ("base_model=Qwen/Qwen3-0.6B", "would have no effect"),
        ("~checkpointer.checkpoint_dir", "checkpointer.checkpoint_dir"),
        ("checkpointer=3", "checkpointer.checkpoint_dir"),
        ("checkpointer.checkpoint_files={filename_format: '{}{}{}', max_filename: 2}", "must be a list"),
    ],
)
def test_the_rest_is_refused(override, expected):
    assert expected in refused("validate", "tune.yaml", override)
