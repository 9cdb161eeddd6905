"""Whole runs on tiny models: the loop, its schedule and its hooks."""

import json
import math
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
from helpers import (
    build,
    chat,
    cli,
    job,
    process,
    read_lines,
    refused,
    steps,
    train,
    wandb_history,
    write_module,
    write_rows,
)
from reference import gap, hf_log_probs, hf_model, log_probs
from safetensors.torch import load_file

from tunekit.optim import cosine_with_warmup

pytestmark = pytest.mark.quick

UNEVEN = [chat("Say it.", "word " * count + "end") for count in (0, 8, 30, 2, 15)]


@pytest.fixture
def model(model_of):
    return model_of("qwen2")


@pytest.mark.parametrize("clip", [None, 0.05])
def test_a_run_equals_a_plain_loop_over_peft(model, clip):
    overrides = [f"dataset.data_files={write_rows(UNEVEN)}", "shuffle=false", "global_batch_size=2", "max_steps=null"]
    overrides += ["epochs=2", "plan.microbatch_tokens=64", f"clip_grad_norm={clip}", "lr_scheduler=null"]
    overrides += ["optimizer=torch.optim.SGD", "optimizer.momentum=0.9"]
    train(model, *overrides, "optimizer.lr=0", "output_dir=start")
    trainer = train(model, *overrides, "optimizer.lr=0.1")

    twin = peft.PeftModel.from_pretrained(hf_model(model), "start/adapter", is_trainable=True)
    parameters = [each for each in twin.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)
    data = trainer.data.dataset
    for line, examples in zip(steps(), [data[:2], data[2:4], data[4:]] * 2, strict=True):
        scores = hf_log_probs(twin, examples)
        optimizer.zero_grad()
        (-scores.mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, clip or math.inf)
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((-scores.mean().item(), norm.item()), rel=1e-4)
        assert line["supervised_tokens"] == len(scores)
        assert line["tokens"] == sum(len(each.sequences[0]) for each in examples)
    assert gap(load_file("out/adapter/adapter_model.safetensors"), peft.get_peft_model_state_dict(twin)) < 1e-4


def test_sharing_changes_only_the_computed_tokens(model):
    train(model)
    train(model, "plan.share_prefixes=false", "output_dir=apart")
    for shared, apart in zip(steps(), steps("apart"), strict=True):
        assert shared["computed_tokens"] < apart["computed_tokens"] == apart["tokens"] == shared["tokens"]
        assert shared["loss"] == pytest.approx(apart["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        (["global_batch_size=100"], 1),
        (["global_batch_size=null", "batch_size=1", "gradient_accumulation_steps=2"], 3),
        (["global_batch_size=1", "epochs=2", "max_steps_per_epoch=2"], 4),
        (["global_batch_size=4", "max_steps=5"], 5),
    ],
)
def test_step_counts(model, overrides, count):
    train(model, f"dataset.data_files={write_rows(UNEVEN)}", "max_steps=null", *overrides)
    assert [line["step"] for line in steps()] == list(range(1, count + 1))
    assert load_file("out/adapter/adapter_model.safetensors")[
        "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    ].any()


def test_each_epoch_has_every_row_once_in_a_seeded_order(model):
    def order(*overrides):
        rows = write_rows([chat("a", "b", id=index) for index in range(11)])
        data = build(model, f"dataset.data_files={rows}", "max_steps=6", *overrides).data
        return [example.row["id"] for step in data for example in step]

    assert order("shuffle=false") == [*range(11), *range(11)]
    assert sorted(order()[:11]) == sorted(order()[11:]) == list(range(11))
    assert order()[:11] != order()[11:]
    assert order() == order() != order("seed=1")


def test_with_checkpointing_in_bf16_every_adapter_moves_and_stays_fp32(model):
    first = train(model, "dtype=bf16", "optimizer.lr=0", "output_dir=start")
    trainer = train(model, "dtype=bf16", "enable_activation_checkpointing=true")
    assert trainer.plan.recompute == "layer"
    for before, after in zip(first.model.parameters(), trainer.model.parameters(), strict=True):
        assert after.dtype == (torch.float32 if after.requires_grad else torch.bfloat16)
        assert torch.equal(before, after) != after.requires_grad
    assert {value.dtype for state in trainer.optimizer.state.values() for value in state.values()} == {torch.float32}


def test_the_saved_adapter_the_merged_model_and_the_live_model_agree(model):
    trainer = train(model, "optimizer.lr=1e-2", "model.lora_dropout=0.1")
    examples = trainer.data.dataset[:3]
    trainer.model.eval()
    live = log_probs(trainer.runner, examples)
    for saved in (peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter", dtype="float32"), hf_model("out/model")):
        assert gap(hf_log_probs(saved, examples), live) < 1e-5
    assert gap(hf_log_probs(hf_model(model), examples), live) > 1e-2


def rates(count, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    make = arguments.pop("make", cosine_with_warmup)
    schedule = make(optimizer, num_training_steps=count, **arguments)
    return [(schedule.get_last_lr()[0], optimizer.step(), schedule.step())[0] for _ in range(count)]


def test_the_schedule():
    from transformers import get_cosine_schedule_with_warmup

    theirs = rates(20, make=get_cosine_schedule_with_warmup, num_warmup_steps=4)
    assert rates(20, num_warmup_steps=4, start_at_zero=True) == pytest.approx(theirs)
    assert rates(20, num_warmup_steps=4) == pytest.approx([0.2, 0.4, 0.6, 0.8, *theirs[4:]])
    assert rates(1) == [1]
    assert rates(100).index(1) == 5


def test_a_torch_scheduler(model):
    schedule = "lr_scheduler={_component_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}"
    train(model, schedule, "optimizer.lr=0.01", "max_steps=3")
    assert [line["lr"] for line in steps()] == [0.01, 0.005, 0.0025]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optimizer.lr=-1"], "learning rate"),
        (["optimizer={_component_: torch.optim.LBFGS}"], "closure"),
        (["lr_scheduler={_component_: torch.optim.lr_scheduler.ReduceLROnPlateau}"], "lr_scheduler"),
        (["device=cuda:77"], "device=auto"),
        (["device=gpu"], "cuda:N"),
        (["loss=torch.nn.MSELoss"], "Objective"),
        (["hooks=[{_component_: torch.nn.ReLU}]"], "on_step"),
    ],
)
def test_faults_that_stop_a_run_before_it_writes(model, overrides, expected):
    assert expected in refused("run", *job(model, *overrides))
    assert not Path("out").exists()


FAULTY = """
import torch
from tunekit.losses import ChunkedCrossEntropy

class Loss(ChunkedCrossEntropy):
    def __init__(self, bad):
        self.bad, self.step = bad, 0

    def count(self, examples):
        self.step += 1
        return super().count(examples)

    def loss(self, scores, batch):
        return -scores.sum() * (torch.nan if self.step in self.bad else 1)
"""


def test_a_non_finite_step_is_shown_and_skipped(model):
    write_module("faulty", FAULTY)
    result = cli("run", *job(model, "loss=faulty.Loss", "loss.bad=[2]", "max_steps=3"))
    assert "Step 2 is skipped: loss nan" in result.stderr
    assert [(line["loss"] is None, line.get("skipped")) for line in steps()] == [
        (False, None),
        (True, True),
        (False, None),
    ]
    assert all(each.isfinite().all() for each in load_file("out/adapter/adapter_model.safetensors").values())


def test_repeated_non_finite_steps_stop_the_run(model):
    write_module("faulty", FAULTY)
    assert "not finite for 3" in refused("run", *job(model, "loss=faulty.Loss", "loss.bad=[2,3,4]", "max_steps=9"))
    assert len(steps()) == 4
    assert not Path("out/adapter").exists()


def test_a_users_hook_adds_metrics_and_stops_the_run(model):
    hook = """
class Stop:
    def __init__(self, at):
        self.at = at

    def on_step(self, trainer, metrics):
        metrics["size"] = next(trainer.model.parameters()).norm()
        if trainer.step == self.at:
            trainer.stop()
"""
    write_module("stopping", hook)
    train(model, "hooks=[{_component_: stopping.Stop, at: 2}]", "max_steps=9")
    assert [line["size"] > 0 for line in steps()] == [True, True]
    assert Path("out/model/config.json").exists()


def test_validation_is_weighted_by_tokens_at_any_microbatch_size(model):
    held_out = f"dataset_val={{_component_: tunekit.data.chat_dataset, data_files: {write_rows(UNEVEN)}}}"
    overrides = [held_out, "max_steps=5", "run_val_every_n_steps=2", "model.lora_dropout=0.5", "optimizer.lr=1e-2"]
    examples = build(model, f"dataset.data_files={write_rows(UNEVEN)}").data.dataset[:]
    for size in (1, 4096):
        train(model, *overrides, f"plan.microbatch_tokens={size}", f"output_dir=out{size}")
        measured = {
            line["step"]: line["val_loss"] for line in read_lines(f"out{size}/metrics.jsonl") if "val_loss" in line
        }
        assert list(measured) == [0, 2, 4, 5]
        for step, folder in ((0, model), (5, f"out{size}/model")):
            assert measured[step] == pytest.approx(-hf_log_probs(hf_model(folder), examples).mean().item(), rel=1e-5)


def test_progress_is_plain_lines_off_a_terminal(model):
    result = cli("run", *job(model, "max_steps=5", "log_every_n_steps=2", "log_peak_memory_stats=true"))
    lines = [line for line in result.stdout.splitlines() if line.startswith("step ")]
    assert [line.split()[1] for line in lines] == ["2/5", "4/5", "5/5"]
    assert all(word in lines[0] for word in (f"loss {steps()[1]['loss']:.4f}", "tokens/s", "left", "peak"))
    assert "\x1b" not in result.output
    assert len(steps()) == 5
    assert 1e8 < steps()[0]["peak_memory_bytes"] < 1e11


def test_progress_is_a_bar_on_a_terminal(model):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "tunekit", "run", *job(model)]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output this way
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert child.returncode == 0
    assert all(word in shown.decode() for word in ("━", "2/2", "tokens/s", "left"))


def test_the_profiler_writes_a_trace_even_in_a_short_run(model):
    train(model, "profiler.enabled=true", "profiler.wait_steps=5", "profiler.warmup_steps=5")
    (trace,) = Path("out/profiling_outputs").iterdir()
    assert {"aten::mm", "_ProductBackward"} <= {
        event.get("name") for event in json.loads(trace.read_text())["traceEvents"]
    }


def test_tensorboard_holds_the_steps(model):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(model, "metric_logger._component_=tunekit.training.TensorBoardLogger")
    events = EventAccumulator("out/tensorboard").Reload().Scalars("loss")
    assert [(each.step, each.value) for each in events] == [
        (line["step"], pytest.approx(line["loss"])) for line in steps()
    ]


def test_wandb_without_a_login_logs_offline_and_says_so(model, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key not in ("WANDB_MODE", "NETRC")}
    # Were the run to go online after all, it would reach only a closed port of this machine.
    environment |= {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    result = process("run", *job(model, "metric_logger._component_=tunekit.training.WandBLogger"), env=environment)
    assert result.returncode == 0, result.stderr
    assert "logs offline" in result.stderr
    assert [(row["_step"], row["loss"]) for row in wandb_history("out")] == [
        (line["step"], line["loss"]) for line in steps()
    ]


def test_a_failing_logger_does_not_stop_training(model):
    write_module(
        "down", "class Down:\n    def on_step(self, trainer, metrics):\n        raise ConnectionError('no route')\n"
    )
    result = cli("run", *job(model, "metric_logger._component_=down.Down"))
    assert "Down failed (no route)" in result.stderr
    assert len(steps()) == 2
    assert Path("out/adapter").is_dir()
