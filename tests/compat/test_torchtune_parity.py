"""Against what torchtune_reference.py recorded of torchtune 0.6.1."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
import torchtune_reference as recorded
import transformers
import yaml
from helpers import cli, steps, write_module
from paths import STORED
from safetensors.torch import load_file, save_file

from tunekit.checkpoint.weights import WeightFiles

pytestmark = pytest.mark.quick

EXAMPLES = """
from torchtune_reference import rows
from tunekit import Example, TokenSequence

def examples(tokenizer):
    return [Example([TokenSequence(row["tokens"], [each >= 0 for each in row["labels"]])]) for row in rows(None)]
"""


@cache
def stored(prefix):
    tensors = load_file(STORED / "torchtune/reference.safetensors")
    return {key.removeprefix(f"{prefix}/"): value for key, value in tensors.items() if key.startswith(f"{prefix}/")}


def run(case, tokenizer, *more):
    family, method, kind = case.split()
    recorded.write_model(family, kind, stored(f"{family} {kind}"), Path("base"))
    Path("tune.yaml").write_text(yaml.safe_dump(recorded.config_of(case, Path.cwd())))
    write_module("same_ids", EXAMPLES)
    overrides = ["dataset=same_ids.examples", "metric_logger=null", *more]
    overrides += ["tokenizer=tunekit.data.chat_tokenizer", f"tokenizer.source={tokenizer}"]
    if method == "lora":
        Path("first").mkdir()
        save_file(stored(f"{case}/adapter"), "first/adapter_model.safetensors")
        Path("first/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6}))
        overrides.append("checkpointer.adapter_checkpoint=first")
    result = cli("run", f"{method}_finetune_single_device", "--config", "tune.yaml", *overrides)
    assert result.exit_code == 0, result.output
    assert "is not the model" not in result.stderr


@pytest.mark.parametrize("case", recorded.CASES)
def test_twenty_steps_give_torchtunes_losses(case, model_of):
    run(case, model_of("qwen2"))
    expected = stored(case)["losses"].tolist()
    assert len(expected) == 20
    assert expected[-1] < expected[0] - 0.3
    assert [step["loss"] for step in steps()] == pytest.approx(expected, abs=1e-4)


def test_metas_format_reads_as_torchtune_converts_it():
    recorded.write_model("llama3_1", "Meta", stored("llama3_1 Meta") | {"rope.freqs": torch.ones(4)}, Path("base"))
    files, expected = WeightFiles(Path("base")), stored("llama3_1 HF")
    assert files.shapes.keys() == expected.keys()
    assert all(files.read(key).equal(value) for key, value in expected.items())
    assert files.read_rows("lm_head.weight", 3, 5).equal(expected["lm_head.weight"][3:5])


def test_a_run_from_metas_format_ends_in_hugging_faces(model_of):
    run("llama3_1 lora Meta", model_of("qwen2"), "max_steps=1")  # whose rate is 0
    recorded.write_model("llama3_1", "HF", stored("llama3_1 HF"), Path("theirs"))
    tokens = torch.arange(60)[None]
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(tokens).logits
        for each in ("out/model", "theirs")
    )
    torch.testing.assert_close(ours, theirs)
