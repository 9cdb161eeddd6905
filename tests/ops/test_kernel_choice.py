"""The check of each fast kernel, what is chosen after it, and `tunekit doctor`."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import stand_ins
import torch
from helpers import cli, job, process, refused

from tunekit.cards import CARDS
from tunekit.errors import UserError
from tunekit.ops.backend import Backend, choose_backend
from tunekit.ops.choice import choose_kernels, fast_forms
from tunekit.ops.delta_rule import Heads
from tunekit.ops.rope import HeadShape
from tunekit.ops.trials import Shapes
from tunekit.ops.verdicts import check

SHAPES = Shapes(64, 96, HeadShape(4, 2, 32), 16)
BF16 = Backend(torch.device("cpu"), torch.bfloat16, torch.bfloat16)
FLASH = BF16.using(attention="flash")


def scaled(factor, rows=slice(None)):
    def flash(*arguments):
        (output,) = stand_ins.flash(*arguments)
        factors = torch.ones(len(output), 1, 1, dtype=output.dtype)
        factors[rows] = factor
        return [output * factors]

    return flash


@pytest.mark.parametrize(
    ("flash", "passes"),
    [
        (stand_ins.flash, True),
        (partial(stand_ins.flash, from_lower_right=False), False),
        (scaled(1.05), False),
        (scaled(0.8, 200), False),
        (scaled(torch.nan, 5), False),
    ],
    ids=["right", "another mask", "5% off", "one row off", "not a number"],
)
def test_a_kernel_passes_only_within_rounding(monkeypatch, flash, passes):
    stand_ins.install(monkeypatch, flash)
    verdict = check("attention", FLASH, SHAPES)
    assert (verdict.passed, verdict.failure) == (passes, None)


def test_a_verdict_is_kept_for_the_same_question_and_a_failure_is_not(monkeypatch):
    assert "NotImplementedError" in check("attention", FLASH, SHAPES).failure  # a CPU has no such kernel
    stand_ins.install(monkeypatch)
    assert check("attention", FLASH, SHAPES).passed
    stand_ins.install(monkeypatch, scaled(2))
    assert check("attention", FLASH, SHAPES).passed
    assert not check("attention", FLASH, SHAPES._replace(heads=HeadShape(4, 2, 16))).passed
    assert not check("attention", replace(FLASH, compute=torch.float32), SHAPES).passed
    for path in Path(".cache/devices").iterdir():
        path.write_text("{")
    assert not check("attention", FLASH, SHAPES).passed


def test_running_out_of_memory_is_no_pass(monkeypatch):
    stand_ins.install(monkeypatch, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="Out of memory on cpu in the small check"):
        check("attention", FLASH, SHAPES)


def test_a_form_that_disagrees_is_passed_over_with_a_warning(monkeypatch, capsys):
    assert choose_kernels(BF16, SHAPES, "auto").kernels.attention == "shifted"
    assert choose_kernels(BF16, SHAPES, "reference") == BF16
    monkeypatch.setenv("TUNEKIT_CACHE", "another")
    monkeypatch.setattr(torch.Tensor, "exp2_", torch.Tensor.exp_)
    assert choose_kernels(BF16, SHAPES, "auto") == BF16
    assert "the shifted form of attention is off by" in capsys.readouterr().err


def test_a_named_choice_that_cannot_run_is_an_error(model_of, monkeypatch):
    arguments = job(model_of("qwen2"), "plan.kernels=triton")
    Path("triton.py").write_text("raise ImportError('not for this platform')")  # the working folder comes first
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    broken = process("run", *arguments)
    assert broken.returncode == 2, broken.stderr
    assert "the kernel for norm failed (ImportError: not for this platform)" in broken.stderr
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "needs a CUDA device" in refused("run", *arguments)
    assert "Choose from: auto, reference, triton" in refused("run", *job(model_of("qwen2"), "plan.kernels=fast"))


@pytest.mark.parametrize(
    ("card", "dtype", "changes", "attention", "recurrence"),
    [
        ("H100", "auto", {}, "flash", "fla"),
        ("3090", "fp32", {}, "efficient", "reference"),
        ("T4", "auto", {}, "efficient", "reference"),
        ("A100", "auto", {"frequencies": 0}, "flex", "fla"),
        ("A100", "auto", {"attention_dropout": True}, "reference", "fla"),
    ],
)
def test_what_each_card_gets(card, dtype, changes, attention, recurrence):
    shapes = SHAPES._replace(recurrence=Heads(2, 4, 16, 16), quantised=True, **changes)
    kernels = choose_kernels(choose_backend("cuda", dtype, card=CARDS[card]), shapes, "auto").kernels
    assert (kernels.attention, kernels.recurrence) == (attention, recurrence)
    assert {kernels.norm, kernels.swiglu, kernels.head, kernels.nf4, kernels.convolution} == {"triton"}


def test_an_h100_with_triton_3_6_avoids_the_kernel_that_the_library_refuses(monkeypatch):
    if pytest.importorskip("triton").__version__ != "3.6.0":
        pytest.skip("needs Triton 3.6")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for capability, forms in (((9, 0), ["fla_kda"]), ((8, 0), ["fla", "fla_kda"])):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        shapes = SHAPES._replace(recurrence=Heads(2, 4, 16, 16))
        assert fast_forms(choose_backend("cuda", "auto"), shapes, "auto")["recurrence"] == forms


def test_the_doctor_checks_every_kernel_and_measures_the_rates(monkeypatch):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = json.loads(cli("doctor", "--json", "--device", device).stdout)
    triton = {each["operation"] for each in found["kernels"] if each["form"] == "triton" and each["passed"]}
    assert triton == {"norm", "swiglu", "rope", "head", "nf4", "convolution", "gated_norm"}
    assert found["flops_per_second"].keys() >= {"fp32", found["compute_dtype"]}
    assert min(found["bytes_per_second"], *found["flops_per_second"].values()) > 0
    assert "no cuda device" in refused("doctor", "--device", "cuda") or device == "cuda"


def test_the_doctor_ends_with_1_if_a_kernel_fails(monkeypatch):
    Path("triton.py").write_text("raise ImportError('not for this platform')")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = process("doctor", "--device", "cpu")
    assert result.returncode == 1, result.stderr
    assert "FAILED ImportError" in result.stdout
