"""Distillation against a computation on the full logits, and the recipe distill."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import cli, read_lines, refused, settings
from reference import gap, hf_gradients, hf_logits, hf_model, loss_and_gradients, peft_twin, random_tree, totals_of
from several import FULL
from torch.utils._python_dispatch import TorchDispatchMode

from tunekit import launch


@pytest.fixture(scope="session")
def padded(run_of, tmp_path_factory):
    """A trained model of the Qwen2 vocabulary, with more rows of padding."""
    folder = shutil.copytree(run_of("qwen2", "max_steps=12") / "model", tmp_path_factory.mktemp("padded") / "model")
    model = hf_model(folder)
    model.resize_token_embeddings(704, mean_resizing=False)
    model.save_pretrained(folder)
    return folder


def job(student, teacher, *overrides):
    return ["distill", "--config", "qwen2_5_0_5b_distill", *settings(student, f"teacher={teacher}", *overrides)]


def trained(*arguments):
    recipe, _, config, *overrides = job(*arguments, "optimizer.lr=0.01", "lr_scheduler=null", "max_steps=1")
    trainer = launch.build(recipe, config, overrides)
    trainer.run()
    return trainer


def divergence(first, second, heat):
    """KL(first || second), of logits."""
    first, second = ((each[:, :640] / heat).log_softmax(-1) for each in (first, second))
    return F.kl_div(second, first, log_target=True, reduction="batchmean") * heat**2


@pytest.mark.parametrize(
    ("changes", "forward_share", "heat", "swapped"),
    [
        ([], 1, 1, False),
        (["kd_loss=tunekit.losses.ReverseKL", "model.apply_lora_to_output=true"], 0, 1, True),
        (["kd_loss=tunekit.losses.SymmetricKL", "kd_loss.sym_kd_ratio=0.2", "kd_loss.temperature=2"], 0.2, 2, False),
        (FULL, 1, 1, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_the_loss_and_gradients_equal_those_of_the_full_logits(model_of, padded, changes, forward_share, heat, swapped):
    student, teacher = (padded, model_of("qwen2")) if swapped else (model_of("qwen2"), padded)
    trainer, examples = trained(student, teacher, "kd_ratio=0.7", *changes), random_tree(3)
    twin = hf_model("out/model") if changes is FULL else peft_twin(trainer.runner, student)
    (logits, targets), taught = hf_logits(twin, examples), hf_logits(hf_model(teacher), examples)[0].detach()
    assert len(targets) > trainer.runner.backend.head_chunk
    kd = forward_share * divergence(taught, logits, heat) + (1 - forward_share) * divergence(logits, taught, heat)
    expected = 0.3 * F.cross_entropy(logits, targets) + 0.7 * kd
    loss, gradients = loss_and_gradients(trainer.runner, examples, trainer.objective)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert gap(gradients, hf_gradients(twin, expected)) < 1e-4
    sums = totals_of(trainer.runner, examples, trainer.objective).sums
    assert float(sums["kd_loss"]) == pytest.approx(kd.item(), rel=1e-4)


class LogitRows(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim == 2 and result.shape[1] in (640, 704):
            self.most = max(self.most, len(result))
        return result


def test_neither_model_has_its_full_logits(model_of, padded):
    trainer = trained(model_of("qwen2"), padded, "plan.microbatch_tokens=10000")
    with LogitRows() as rows:
        totals_of(trainer.runner, examples := random_tree(3), trainer.objective)
    assert rows.most == trainer.runner.backend.head_chunk < sum(each.target_count for each in examples)


def test_a_student_moves_towards_its_teacher(model_of, padded):
    changes = "kd_ratio=1", "max_steps=20", "optimizer.lr=0.01", "val_fraction=0.05"
    assert cli("run", *job(model_of("qwen2"), padded, *changes)).exit_code == 0
    first, *_, last = read_lines("out/metrics.jsonl")
    assert last["val_loss"] == last["val_kd_loss"] < 0.4 * first["val_kd_loss"]
    assert json.loads(Path("out/report.json").read_text())["worst_rows"]


def test_the_teacher_may_be_another_architecture_with_an_adapter(model_of, run_of):
    adapter = "teacher_model=tunekit.models.lora_decoder", "teacher_model.apply_lora_to_mlp=true"
    adapter += ("teacher_model.lora_attn_modules=[q_proj,v_proj,o_proj]",)
    adapter += (f"teacher_checkpointer.adapter_checkpoint={run_of('qwen3_5')}",)
    assert cli("run", *job(model_of("qwen3"), model_of("qwen3_5"), *adapter)).exit_code == 0
    assert cli("run", *job(model_of("qwen3"), run_of("qwen3_5") / "model", "output_dir=merged")).exit_code == 0
    got, wanted = (read_lines(f"{each}/metrics.jsonl")[0]["kd_loss"] for each in ("out", "merged"))
    assert got == pytest.approx(wanted, rel=1e-4)


def test_a_runs_folder_and_another_recipe_are_named_as_the_mistake(model_of, run_of):
    assert f"instead: {run_of('qwen2')}/model" in refused("check", *job(model_of("qwen2"), run_of("qwen2")))
    assert "of the recipe distill" in refused("check", "lora_single_device", *job(*[model_of("qwen2")] * 2)[1:])


def test_the_check_counts_the_teacher(model_of):
    large = shutil.copytree(model_of("qwen2"), Path("large"), ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((large / "config.json").read_text())
    (large / "config.json").write_text(json.dumps(config | {"intermediate_size": 2_500_000}))
    small, big = (
        json.loads(cli("check", *job(model_of("qwen2"), each), "--json").stdout) for each in (model_of("qwen2"), large)
    )
    assert big["peak_memory_bytes"] - small["peak_memory_bytes"] > 0.95 * 4 * 2 * 3 * 64 * 2_500_000


@pytest.mark.parametrize(
    ("teacher", "change", "expected"),
    [
        ("llama3", "kd_ratio=0.5", "is not the trained model's"),
        ("qwen3", "kd_ratio=0.5", "'<think>'"),
        ("qwen2", "kd_ratio=1.5", "Choose 0 to 1"),
        ("qwen2", "teacher_model=null", "Set teacher_model"),
        ("qwen2", "loss={_component_: tunekit.losses.DPO}", "no other loss"),
    ],
)
def test_a_mismatch_is_refused(model_of, teacher, change, expected):
    assert expected in refused("check", *job(model_of("qwen2"), model_of(teacher), change))
