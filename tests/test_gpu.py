"""What only a GPU can show. Run these with `pytest -m gpu`."""

from dataclasses import replace

import pytest
import torch
from helpers import cli, steps, train
from reference import gap, loaded_engine, loss_and_gradients, random_tree
from several import ON_TWO, assert_same_run, command, run_all
from tiny import FAMILIES

from tunekit.losses import ChunkedCrossEntropy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"flex": False, "fla": False}, {"compile": True}, {"offload": True}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp16", 0.05)])
def test_gradients_equal_those_on_the_cpu(model_of, family, options, dtype, tolerance, capsys):
    torch.compiler.reset()
    cpu, gpu = loaded_engine(model_of(family)), loaded_engine(model_of(family), device="cuda", dtype=dtype)
    assert "Going on without" not in capsys.readouterr().err
    gpu.backend = replace(gpu.backend, **options)
    for seed in range(4):
        (loss, gradients), (true_loss, true) = (loss_and_gradients(each, random_tree(seed)) for each in (gpu, cpu))
        assert loss == pytest.approx(true_loss, rel=tolerance / 10)
        assert gap(gradients, true) < tolerance


@pytest.mark.parametrize("compile", [False, True])
def test_dora_on_nf4_equals_that_on_the_cpu(model_of, compile):
    kind = {"use_dora": True, "quantize_base": True}
    cpu = loaded_engine(model_of("qwen2"), **kind)
    gpu = loaded_engine(model_of("qwen2"), device="cuda", backend={"compile": compile}, **kind)
    assert gap(*(loss_and_gradients(each, random_tree(0))[1] for each in (gpu, cpu))) < 0.02


def test_a_step_never_waits_for_the_device(model_of):
    engine = loaded_engine(model_of("qwen2"), device="cuda", dtype="bf16")
    engine.run(random_tree(0), ChunkedCrossEntropy(), 1)  # compiling does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums, _ = engine.run(random_tree(0), ChunkedCrossEntropy(), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums["loss"].isfinite()


def test_flash_linear_attention_passes_its_trial(model_of):
    pytest.importorskip("fla")
    assert loaded_engine(model_of("qwen3_5"), device="cuda", dtype="bf16").backend.fla


def test_a_run_learns(model_of):
    train(model_of("qwen2"), "device=cuda", "dtype=bf16", "max_steps=30", "optimizer.lr=1e-2")
    assert steps()[-1]["loss"] < 0.9 * steps()[0]["loss"]


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_offloading_changes_no_result(model_of, kind, stage):
    plans = f"offload=true shard_stage={stage}", "offload=false"
    for plan in plans:
        assert cli("run", *command(model_of, kind, plan, "device=cuda", "dtype=bf16")).exit_code == 0
    assert_same_run(*(f"{kind}-{plan}" for plan in plans), tolerance=0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("kind", ["dora", "tied_full"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_every_plan_gives_the_result_of_one_gpu(model_of, kind, dtype, tolerance):
    plans, changes = [*ON_TWO, "replicate=2"], ("device=cuda", f"dtype={dtype}")
    run_all(2, [command(model_of, kind, plan, *changes) for plan in plans])
    assert cli("run", *command(model_of, kind, "", *changes)).exit_code == 0
    for plan in plans:
        assert_same_run(f"{kind}-{plan}", f"{kind}-", tolerance)
