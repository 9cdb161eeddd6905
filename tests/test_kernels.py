"""Each tuned function beside its plain form, and the GPU's code paths as far as a CPU can run them."""

import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from reference import gap, loaded_engine, loss_and_gradients, random_tree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tunekit.adapters.lora import AdapterSpec, LoRALinear
from tunekit.batch import build_batch
from tunekit.losses import ChunkedCrossEntropy
from tunekit.modules import attention_flex
from tunekit.ops.attention import tree_attention
from tunekit.ops.backend import Backend
from tunekit.modules.head import score_in_chunks, target_log_probs
from tunekit.modules.linear import Linear
from tunekit.modules.mlp import swiglu
from tunekit.modules.norm import RMSNorm
from tunekit.modules.rope import Rope
from tunekit.ops.saving import LeanSaving
from tunekit.parallel import startup

CPU = Backend(torch.device("cpu"), torch.bfloat16, torch.float32)
needs_compiler = pytest.mark.skipif(not shutil.which("g++") and not shutil.which("clang++"), reason="no C++ compiler")


def randn(*shape):
    return torch.randn(shape).requires_grad_()


def assert_same(tuned, plain, inputs, tolerance=1e-5):
    upstream = torch.randn_like(plain)
    assert gap(tuned, plain) < tolerance
    expected = torch.autograd.grad(plain, inputs, upstream)
    for got, true in zip(torch.autograd.grad(tuned, inputs, upstream.to(tuned.dtype)), expected, strict=True):
        assert gap(got, true) < tolerance


def frozen_linear(inputs, outputs, bias=False):
    layer = Linear(inputs, outputs, bias).bfloat16().requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_(std=0.3)
    return layer


def plain_attention(q, k, v, subtree_end):
    index = torch.arange(len(q))
    mask = (index <= index[:, None]) & (index[:, None] < subtree_end)
    q, k, v = (each.transpose(0, 1) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1).flatten(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_norm():
    norm, x = RMSNorm(32, 1e-5), randn(9, 3, 32)
    norm.weight.data.normal_()
    assert_same(norm(x, torch.float32), F.rms_norm(x, [32], norm.weight, 1e-5), [x, norm.weight])


def test_swiglu():
    gate, up = randn(9, 32), randn(9, 32)
    assert_same(swiglu(gate, up), F.silu(gate) * up, [gate, up])


def test_a_large_narrow_weight_is_converted_in_blocks():
    layer, x = frozen_linear(700, 5000, bias=True), randn(5, 700)
    assert_same(layer(x), F.linear(x, layer.weight.float(), layer.bias.float()), [x])


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_lora(dropout):
    layer, x = LoRALinear(frozen_linear(20, 30, bias=True), AdapterSpec(4, 12, dropout)), randn(9, 20)
    a, b = layer.lora_A, layer.lora_B
    a.data.normal_(), b.data.normal_()
    torch.manual_seed(1)
    tuned = layer(x)
    torch.manual_seed(1)
    plain = F.linear(x, layer.weight.float(), layer.bias.float()) + 3 * F.dropout(x, dropout) @ a.T @ b.T
    assert_same(tuned, plain, [x, a, b])


@pytest.mark.parametrize("rows", [1, 7, 49, 64, 600])
@pytest.mark.parametrize("confident", [False, True])
def test_the_streamed_head(rows, confident):
    head, hidden = frozen_linear(64, 9000), randn(rows, 64)
    targets = torch.randint(9000, [rows])
    targets[0] = 8999
    if confident:
        hidden.data = 0.1 * hidden.data + 3 * head.weight[targets].float()
    tuned = score_in_chunks(head, hidden, targets, target_log_probs, CPU)
    plain = (hidden.double() @ head.weight.double().T).log_softmax(-1)[range(rows), targets]
    assert_same(tuned, plain, [hidden], tolerance=1e-4)


def test_far_positions_have_angles_of_their_own():
    cos, _ = Rope(1e4).angles(torch.tensor([8190, 8191]), 8)
    assert cos.dtype == torch.float32
    assert cos[:, 0, 0].tolist() == pytest.approx(torch.tensor([8190.0, 8191.0]).double().cos().tolist(), abs=1e-6)


def test_only_the_inputs_of_a_remakeable_activation_are_kept():
    gate, up = randn(4, 8) * 1, randn(4, 8) * 1
    with LeanSaving(CPU):
        loss = swiglu(gate, up).square().sum()
    narrow_gate, narrow_up = (each.detach().bfloat16().float() for each in (gate, up))
    remade = F.silu(narrow_gate) * narrow_up
    assert gap(torch.autograd.grad(loss, up)[0], 2 * remade * F.silu(narrow_gate)) < 1e-6


def test_what_compiled_code_saves_keeps_its_strides():
    half = (randn(5, 2, 8) * 2)[:, 0]
    with LeanSaving(replace(CPU, compile=True)):
        output = half.sin()
    assert output.grad_fn._saved_self.stride() == half.stride()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("compute", [torch.float32, torch.bfloat16])
def test_portable_attention(seed, compute):
    backend = replace(CPU, compute=compute)
    ends = build_batch(random_tree(seed), multiple=backend.multiple).subtree_end
    q, k, v = randn(len(ends), 6, 16), randn(len(ends), 2, 16), randn(len(ends), 2, 16)
    tuned = tree_attention(ends, backend)(q.to(compute), k.to(compute), v.to(compute))
    assert_same(tuned, plain_attention(q, k, v, ends), [q, k, v], 1e-5 if compute == torch.float32 else 1e-2)


@pytest.mark.parametrize("seed", range(20))
def test_the_block_lists_of_flex_cover_exactly_the_mask(seed):
    examples = random_tree(seed) + random_tree(seed + 100)
    ends = build_batch(examples, multiple=128, share_prefixes=seed % 2 == 0).subtree_end
    index, mask = torch.arange(len(ends)), attention_flex.block_mask(ends, torch.device("cpu"))
    seen = mask.mask_mod(0, 0, index[:, None], index)
    assert torch.equal(seen, (index <= index[:, None]) & (index[:, None] < ends))
    for row, blocks in enumerate(seen.view(-1, 128, len(ends) // 128, 128).transpose(1, 2)):
        full = mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]].tolist()
        partial = mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]].tolist()
        assert full == [column for column, block in enumerate(blocks) if block.all()]
        assert partial == [column for column, block in enumerate(blocks) if block.any() and not block.all()]


@needs_compiler
def test_compiled_flex_equals_portable_attention():
    """Compiled, since uncompiled flex ignores the block lists."""
    ends = build_batch(startup.trial_examples(600), multiple=128).subtree_end
    q, k, v = torch.randn(len(ends), 4, 16), torch.randn(len(ends), 2, 16), torch.randn(len(ends), 2, 16)
    fused, portable = (tree_attention(ends, replace(CPU, flex=flex)) for flex in (True, False))
    assert gap(fused(q, k, v), portable(q, k, v)) < 1e-5


@needs_compiler
def test_compiled_layers_give_the_same_gradients(model_of):
    engine, examples = loaded_engine(model_of("qwen3")), random_tree(0)
    expected_loss, expected = loss_and_gradients(engine, examples)
    engine.backend = replace(engine.backend, compile=True)
    torch._dynamo.utils.counters.clear()
    loss, gradients = loss_and_gradients(engine, examples)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert gap(gradients, expected) < 1e-4


class OneDevice(TorchDispatchMode):
    """The meta device accepts CPU operands that a GPU would refuse."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {each.device for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.ndim}
        assert len(devices) <= 1, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("recompute", ["none", "layer"])
@pytest.mark.parametrize("adapt_head", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_microbatch_never_waits_for_the_device_or_mixes_devices(model_of, family, recompute, adapt_head):
    """On the meta device, reading any value back raises."""
    engine = loaded_engine(model_of(family), dtype="bf16", apply_lora_to_output=adapt_head)
    engine.model.to("meta")
    engine.backend = Backend(torch.device("meta"), torch.bfloat16, torch.bfloat16)
    engine.chosen = replace(engine.chosen, recompute=recompute)
    with OneDevice():
        sums, _ = engine.run(random_tree(0), ChunkedCrossEntropy(), 1)
    assert sums["loss"].is_meta
    assert all(each.grad.is_meta for each in engine.model.parameters() if each.requires_grad)


def test_a_kernel_that_fails_at_start_up_is_given_up(model_of, capsys):
    """Flex has no backward pass on a CPU."""
    engine = loaded_engine(model_of("qwen2"))
    assert startup.working_backend(engine.model, replace(engine.backend, flex=True)) == engine.backend
    assert "Going on without fused attention" in capsys.readouterr().err


def test_a_kernel_that_disagrees_at_start_up_is_given_up(model_of, capsys, monkeypatch):
    def leaky(q, k, v, **options):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(attention_flex, "_compiled", lambda dynamic: leaky)
    engine = loaded_engine(model_of("qwen2"))
    assert startup.working_backend(engine.model, replace(engine.backend, flex=True)) == engine.backend
    assert "disagrees with the portable path" in capsys.readouterr().err
