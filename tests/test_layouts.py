"""Sharded, tensor and pipeline plans on real processes, against one process."""

import json
from pathlib import Path

import pytest
from helpers import cli, write_rows
from reference import gap
from safetensors.torch import load_file
from several import run_all
from test_distributed import ROWS, arguments, assert_same_run

DORA = "model.use_dora=true", "model.apply_lora_to_output=true"
# A family, the recipe and what is trained. Between them: tied and untied heads, every bias, and q/k norm.
KINDS = {
    "lora": ("qwen2", "lora", "plan.recompute=layer"),
    "dora": ("llama2", "lora", *DORA, "model.lora_attn_modules=[q_proj,k_proj,v_proj,o_proj]", "model.lora_rank=1"),
    "tied_dora": ("llama3", "lora", *DORA, "dtype=bf16"),
    "qlora": ("qwen3", "lora", "model.quantize_base=true"),
    "full": ("qwen3", "full"),
    "tied_full": ("qwen2", "full", "plan.recompute=attention"),
    "biased_full": ("llama2", "full"),
}
ON_TWO = {
    "stage1": "shard=2 shard_stage=1",
    "stage2": "shard=2 shard_stage=2",
    "stage3": "shard=2 shard_stage=3",
    "offload": "shard=2 shard_stage=3 offload=true",
    "tensor": "tensor=2",
    "pipeline": "pipeline=2",
}
ON_FOUR = {
    "shard_tensor": "shard=2 tensor=2 shard_stage=3",
    "replicate_shard": "replicate=2 shard=2 shard_stage=2",
    "replicate_pipeline": "replicate=2 pipeline=2",
    "shard_pipeline": "shard=2 pipeline=2 shard_stage=3",
    "tensor_pipeline": "tensor=2 pipeline=2",
}
CASES = {
    2: [(plan, kind) for plan in ON_TWO for kind in KINDS if (plan, kind) != ("tensor", "qlora")],
    4: [(plan, kind) for plan in ON_FOUR for kind in ("dora", "lora", "tied_full")],
}


def command(model_of, kind, plan="", *overrides):
    """Three held-out rows, and micro-batches so small that the shares have different numbers of them."""
    family, recipe, *changes = KINDS[kind]
    held_out = write_rows(ROWS[:3], "held_out.jsonl")
    changes += [f"dataset_val={{_component_: tunekit.data.chat_dataset, data_files: {held_out}}}", "clip_grad_norm=0.5"]
    changes += [f"plan.{each}" for each in ("microbatch_tokens=160", *(ON_TWO | ON_FOUR).get(plan, plan).split())]
    return arguments(model_of(family), *changes, f"output_dir={kind}-{plan}", *overrides, kind=recipe)


def output(folder, name):
    return load_file(next(Path(folder, name).glob("*.safetensors")))


def assert_same_result(folder, expected, tolerance=1e-4):
    assert_same_run(folder, expected, tolerance)
    for name in ("adapter", "model") if Path(expected, "adapter").exists() else ("model",):
        assert gap(output(folder, name), output(expected, name)) < 30 * tolerance


@pytest.mark.parametrize("processes", CASES)
def test_every_plan_gives_the_result_of_one_process(model_of, processes, subtests):
    result = run_all(processes, [command(model_of, kind, plan) for plan, kind in CASES[processes]])
    assert "Warning" not in result.stderr.replace("Warning: 3 rows", "")
    for kind in dict.fromkeys(kind for _, kind in CASES[processes]):
        assert cli("run", *command(model_of, kind)).exit_code == 0
    for plan, kind in CASES[processes]:
        with subtests.test(plan=plan, kind=kind):
            assert_same_result(f"{kind}-{plan}", f"{kind}-", 1e-2 if kind == "tied_dora" else 1e-4)
            got, wanted = (json.loads(Path(f"{kind}-{each}/report.json").read_text()) for each in (plan, ""))
            assert got["before"] == wanted["before"] or kind == "tied_dora"
            assert got["worst_rows"][0]["loss"] == pytest.approx(wanted["worst_rows"][0]["loss"], rel=1e-2)
