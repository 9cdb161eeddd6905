"""Each Triton kernel beside its formula in fp64: in Triton's interpreter, and on a GPU where there is one."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import chat, cli, process, settings, steps, write_rows
from reference import assert_same, gap

from tunekit.ops import nf4
from tunekit.ops.backend import DTYPES, Backend, Kernels
from tunekit.ops.convolution import convolve
from tunekit.ops.gated_norm import gated_rms_norm
from tunekit.ops.head import log_probs
from tunekit.ops.launch import watching
from tunekit.ops.norm import Norm, add_rms_norm
from tunekit.ops.rope import HeadShape, split_heads
from tunekit.ops.saving import LeanSaving
from tunekit.ops.swiglu import swiglu

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton compiles for the GPU here")
TRITON = Kernels(**dict.fromkeys(["norm", "swiglu", "rope", "head", "nf4", "convolution", "gated_norm"], "triton"))
# The interpreter cuts bf16 off where a GPU rounds it.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(
    params=[
        pytest.param((device, dtype), id=f"{device}-{dtype}", marks=interpreted if device == "cpu" else pytest.mark.gpu)
        for device in ("cpu", "cuda")
        for dtype in DTYPES
    ]
)
def backend(request):
    torch.manual_seed(0)
    device, dtype = request.param
    return Backend(torch.device(device), torch.float32, DTYPES[dtype], TRITON)


def draw(backend, *shape, dtype=None, scale=1):
    """An fp64 leaf whose values the backend's dtype holds exactly."""
    return (torch.randn(shape) * scale).to(dtype or backend.compute).double().requires_grad_()


def given(x, backend, dtype=None, *, strided=False):
    """As a kernel's input. A strided one has gaps between its values, as a slice has."""
    x = x.to(backend.device, dtype or backend.compute)
    return torch.stack([x, x], -1)[..., 0] if strided else x


def check(backend, tuned, plain, inputs, *, strided=False):
    """`tuned` runs as in a layer, and its result is read again in the backward pass, as the next product does."""
    with LeanSaving(backend):
        results = [each for each in tuned() if each is not None]
        results = [each * torch.ones(1, device=each.device, dtype=each.dtype, requires_grad=True) for each in results]
    if strided:  # so that the gradients come with gaps too
        results = [torch.stack([each, torch.zeros_like(each)], -1)[..., 0] for each in results]
    if not results[0].numel():
        assert [each.shape for each in results] == [each.shape for each in plain]
        assert not any(each.any() for each in torch.autograd.grad(sum(each.sum() for each in results), inputs))
        return
    assert_same(results, plain, inputs, TOLERANCE[backend.compute])


SIZES = pytest.mark.parametrize(
    ("rows", "width", "strided"), [(0, 8, False), (1, 3, False), (37, 100, True), (70, 64, False), (3, 2500, False)]
)


@SIZES
@pytest.mark.parametrize(("adds", "offset"), [(True, 0), (False, 1)])
def test_norm(backend, rows, width, strided, adds, offset):
    x, update, weight = draw(backend, rows, width), draw(backend, rows, width), draw(backend, width)
    weight.data[0], weight.data[1] = -offset, 2.0**-20 - offset  # gains that lose their input
    total = x + update if adds else x

    def tuned():
        added = given(update, backend, strided=strided) if adds else None
        norm = Norm(given(weight, backend, torch.float32), 1e-2, offset)
        return add_rms_norm(given(x, backend, torch.float32, strided=strided), added, norm, backend)

    plain = total, F.rms_norm(total, [width], weight + offset, 1e-2)
    check(backend, tuned, plain, [x, weight, *[update] * adds], strided=strided)


@SIZES
def test_swiglu(backend, rows, width, strided):
    both = draw(backend, rows, 2 * width, scale=2)
    both.data[:, 0], both.data[1:, 1] = 0, -200  # where silu, by which the backward pass divides, is zero
    plain = F.silu(both[:, :width]) * both[:, width:]
    check(backend, lambda: [swiglu(given(both, backend, strided=strided), backend)], [plain], [both], strided=strided)


def test_what_is_dropped_is_made_again_the_same(backend):
    x, weight = (given(draw(backend, *shape), backend, torch.float32) for shape in ((5, 16), (16,)))
    with LeanSaving(backend):
        normalised = add_rms_norm(x, None, Norm(weight, 1e-6), backend)[1]
        outputs = [
            normalised,
            swiglu(normalised * 1, backend),
            gated_rms_norm(x[:, None], normalised, weight, 1, backend),
        ]
        squares = [each.square() for each in outputs]
    for output, square in zip(outputs, squares, strict=True):
        assert gap(square.grad_fn._saved_self, output) < TOLERANCE[backend.compute]


@pytest.mark.parametrize(
    ("rows", "shape", "half", "bias", "offset", "strided"),
    [
        (0, HeadShape(2, 1, 16), 8, True, 0, False),
        (1, HeadShape(1, 1, 2), 1, False, None, False),
        (37, HeadShape(6, 2, 16), 8, True, None, True),
        (21, HeadShape(3, 3, 20), 10, True, 0, False),
        (9, HeadShape(4, 2, 64, gated=True), 8, False, 1, True),
    ],
)
def test_rope(backend, rows, shape, half, bias, offset, strided):
    """An `offset` of None means no norm."""
    qkv, added, gains = draw(backend, rows, shape.width), draw(backend, shape.width), draw(backend, 2, shape.size)
    angles = torch.randn(rows, 1, half) * 3

    def rotated(x, gain):
        x = x if offset is None else F.rms_norm(x, [shape.size], gain + offset, 1e-2)
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles.double())
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    heads = (qkv + added * bias).unflatten(1, (shape.width // shape.size, shape.size))
    q, k, v = heads.split([shape.queries * (1 + shape.gated), shape.keys, shape.keys], 1)
    plain = [rotated(q[:, :: 1 + shape.gated], gains[0]), rotated(k, gains[1]), v, *[q[:, 1::2]] * shape.gated]

    def tuned():
        norms = None if offset is None else [Norm(each, 1e-2, offset) for each in given(gains, backend, torch.float32)]
        tables = [each.to(backend.device) for each in (angles.cos(), angles.sin())]
        own_bias = given(added, backend, torch.float32) if bias else None
        return split_heads(given(qkv, backend, strided=strided), shape, own_bias, norms, tables, backend)

    check(backend, tuned, plain, [qkv, *[added] * bias, *[gains] * (offset is not None)], strided=strided)


@pytest.mark.parametrize(
    ("rows", "words", "strided"), [(0, 5, False), (1, 2, False), (37, 641, True), (5, 8193, False)]
)
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("temperature", "entropy"), [(1, False), (0.7, True)])
def test_head(backend, rows, words, strided, trained, temperature, entropy):
    hidden, weight = draw(backend, rows, 24), draw(backend, words, 24, scale=0.15).requires_grad_(trained)
    targets = torch.randint(words, [rows])
    targets[:1] = words - 1  # which may be a tile's only column
    log_p = (hidden @ weight.T / temperature).log_softmax(1)
    plain = [log_p[range(rows), targets], *[-(log_p.exp() * log_p).sum(1)] * entropy]

    def tuned():
        inputs = given(hidden, backend, strided=strided), given(weight, backend, torch.float32 if trained else None)
        return log_probs(*inputs, given(targets, backend, torch.int64, strided=strided), temperature, entropy, backend)

    check(backend, tuned, plain, [hidden, *[weight] * trained], strided=strided)


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (64, 96), (40, 576)])
def test_nf4_is_the_references_bit_for_bit(backend, shape):
    stored = nf4.quantise(torch.randn(shape) * 0.02)
    for rows in (stored, stored[::2], stored[:0]):
        output = torch.empty(len(rows), shape[1], dtype=backend.compute, device=backend.device)
        expected = nf4.dequantise(rows, shape[1]) if len(rows) else output
        assert nf4.decode(rows.to(backend.device), output, backend).equal(expected.to(output))


@pytest.mark.parametrize(
    ("count", "tokens", "channels", "window", "strided"),
    [(0, 5, 8, 4, False), (1, 1, 3, 4, False), (3, 37, 100, 4, True), (2, 16, 64, 2, False)],
)
def test_convolution(backend, count, tokens, channels, window, strided):
    x, taps = draw(backend, count, window - 1 + tokens, channels), draw(backend, window, channels)
    plain = F.silu(F.conv1d(x.mT, taps.T[:, None], groups=channels)).mT

    def tuned():
        return [convolve(given(x, backend, strided=strided), given(taps, backend, torch.float32), backend)]

    check(backend, tuned, [plain], [x, taps], strided=strided)


@SIZES
def test_gated_norm(backend, rows, width, strided):
    x, gate, weight = draw(backend, rows, 3, width), draw(backend, rows, 3 * width), draw(backend, width)
    plain = F.rms_norm(x, [width], weight, 1e-2).flatten(1) * F.silu(gate)

    def tuned():
        inputs = (given(each, backend, strided=strided) for each in (x, gate))
        return [gated_rms_norm(*inputs, given(weight, backend, torch.float32), 1e-2, backend)]

    check(backend, tuned, [plain], [x, gate, weight], strided=strided)


@pytest.mark.gpu
def test_rows_past_two_billion_values():
    backend = Backend(torch.device("cuda"), torch.float16, torch.float16, TRITON)
    both = torch.randn(2**31 // 8192 + 5, 8192, dtype=torch.float16, device="cuda")
    gate, up = both[-5:].float().chunk(2, 1)
    assert gap(swiglu(both, backend)[-5:], F.silu(gate) * up) < 1e-3


JOBS = {
    "lora": ["lora_single_device", "--config", "qwen2_5_3b_lora"],
    "dora": ["lora_single_device", "--config", "qwen2_5_3b_lora", "model.use_dora=true"],
    "qlora": ["lora_single_device", "--config", "qwen2_5_3b_lora", "model.quantize_base=true"],
    "full": ["full_single_device", "--config", "qwen2_5_0_5b_full"],
    "dpo": ["dpo", "--config", "qwen2_5_3b_dpo"],
}


def command(model, job, kernels):
    """The second step has an adapter that is not zero."""
    words = ["red", "green and blue", "a long way from home", "no"]
    pairs = [{"prompt": f"Say {each}.", "chosen": each, "rejected": "never"} for each in words]
    data = write_rows(pairs if job == "dpo" else [chat(f"Say {each}.", each) for each in words])
    changes = [f"dataset.data_files={data}", "global_batch_size=2", "optimizer.lr=3e-3", "lr_scheduler=null"]
    return ["run", *JOBS[job], *settings(model, *changes, f"plan.kernels={kernels}", f"output_dir={kernels}")]


def assert_same_steps():
    pairs = list(zip(steps("triton"), steps("reference"), strict=True))
    assert len(pairs) == 2
    for got, expected in pairs:
        assert [got["loss"], got["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=1e-4)


# The interpreter is slow, so the usual run has each job once and each family at least once.
USUAL = {"lora": "qwen3_5", "dora": "llama3", "qlora": "qwen2", "full": "qwen3", "dpo": "qwen2"}


@interpreted
@pytest.mark.parametrize(
    ("job", "family"),
    [
        pytest.param(job, family, marks=() if USUAL[job] == family else pytest.mark.long)
        for job in JOBS
        for family in ("qwen2", "qwen3", "qwen3_5", "llama3")
    ],
)
def test_a_run_through_the_kernels_equals_the_references(model_of, family, job, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TUNEKIT_CACHE", str(tmp_path_factory.getbasetemp() / "verdicts"))  # each is checked once
    launched = set()

    def note(launch):
        if Path(kernels, "config.yaml").exists():  # the checks and the planning are over
            launched.add(launch.name.partition(".")[0])

    for kernels in ("reference", "triton"):
        with watching(note):
            assert cli(*command(model_of(family), job, kernels)).exit_code == 0
        assert bool(launched) == (kernels == "triton")
    expected = {"norm", "swiglu", "rope", "head", *["nf4"] * (job == "qlora")}
    assert launched == expected | ({"convolution", "gated_norm"} if family == "qwen3_5" else set())
    assert_same_steps()


@interpreted
def test_the_command_in_a_process_of_its_own(model_of):
    result = process(*command(model_of("qwen3"), "lora", "triton"), "plan.recompute=layer")
    assert result.returncode == 0, result.stderr
    assert "triton norm, swiglu, rope, head" in result.stdout
    assert cli(*command(model_of("qwen3"), "lora", "reference")).exit_code == 0
    assert_same_steps()
    assert Path("triton/adapter/adapter_model.safetensors").exists()
