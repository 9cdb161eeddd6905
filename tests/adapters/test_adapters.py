"""DoRA's dropout, NF4 and fp16. test_parity.py holds the plain comparisons with PEFT."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers import build, cli, job, refused, steps, train
from reference import (
    gap,
    hf_gradients,
    hf_log_probs,
    hf_model,
    load,
    loaded_runner,
    log_probs,
    loss_and_gradients,
    peft_twin,
    random_examples,
    random_tree,
)
from safetensors.torch import load_file, save_file
from torchao.quantization import to_nf4

from tunekit import Plan
from tunekit.checkpoint import HFCheckpointer
from tunekit.generation.loading import describe_trained
from tunekit.losses import ChunkedCrossEntropy
from tunekit.modules.linear import Linear
from tunekit.ops.backend import choose_backend
from tunekit.ops.formats import NF4
from tunekit.ops.nf4 import dequantise, quantise

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")]


def test_dora_with_dropout_equals_peft_under_the_same_draws(model_of):
    runner = loaded_runner(model_of("qwen2"), use_dora=True, lora_dropout=0.3)
    path = "model.layers.0.self_attn.q_proj"  # which has a bias
    ours = runner.model.get_submodule(path).train()
    theirs = peft_twin(runner, model_of("qwen2")).base_model.model.get_submodule(path).train()
    x, upstream = torch.randn(9, 64, requires_grad=True), torch.randn(9, 64)
    results = []
    for layer, arguments in ((ours, [runner.backend]), (theirs, [])):
        torch.manual_seed(1)
        output = layer(x, *arguments)
        trained = [each for each in layer.parameters() if each.requires_grad]
        results.append(dict(enumerate([output, *torch.autograd.grad(output, [x, *trained], upstream)])))
    assert gap(*results) < 1e-5
    assert gap(ours.eval()(x, runner.backend), results[0][0]) > 1e-3


def test_dora_starts_as_its_base_and_then_follows_peft_step_by_step(model_of):
    """A norm kept from an earlier step would show here."""
    folder = model_of("llama2")
    trainer = build(folder, "model.use_dora=true", "max_steps=4", "optimizer.lr=0.02", "lr_scheduler=null")
    twin, expected = peft_twin(load(trainer.engine, trainer.checkpointer), folder), []
    optimizer = torch.optim.AdamW([each for each in twin.parameters() if each.requires_grad], 0.02, weight_decay=0.01)
    for examples in trainer.data:
        optimizer.zero_grad()
        (loss := -hf_log_probs(twin, examples).mean()).backward()
        optimizer.step()
        expected.append(loss.item())
    assert expected[0] == pytest.approx(-hf_log_probs(hf_model(folder), trainer.data[0]).mean().item(), rel=1e-5)
    train(folder, "model.use_dora=true", "max_steps=4", "optimizer.lr=0.02", "lr_scheduler=null")
    assert [step["loss"] for step in steps()] == pytest.approx(expected, rel=1e-3)
    peft.PeftModel.from_pretrained(hf_model(folder), "out/adapter")


@pytest.mark.parametrize("shape", [(256, 64), (512, 576)])
def test_nf4_equals_torchao_bit_for_bit(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert dequantise(quantise(weight), shape[1]).equal(to_nf4(weight).get_original_weight())


@pytest.mark.parametrize("shape", [(192, 576), (1, 1), (7, 33), (64, 96), (3000, 700)])
def test_nf4_takes_any_shape(shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 0.02
    weight[1::5] = 0
    layer = Linear(shape[1], shape[0], bias=False)
    layer.weight, layer.format = torch.nn.Parameter(quantise(weight), requires_grad=False), NF4
    dense = layer.dense_weight(torch.float32)
    assert gap(dense, weight) < 0.1
    assert not dense[1::5].any()
    x = torch.randn(5, shape[1], requires_grad=True)
    outputs = layer(x, choose_backend("cpu", "fp32")), F.linear(x, dense)
    assert gap(*outputs) < 1e-5
    assert gap(*(torch.autograd.grad(each.square().sum(), x)[0] for each in outputs)) < 1e-5


def dequantised_copy(folder):
    copy = shutil.copytree(folder, Path("dequantised"))
    for path in copy.glob("*.safetensors"):
        weights = load_file(path)
        for key in [key for key in weights if key.endswith("_proj.weight")]:
            weights[key] = dequantise(quantise(weights[key]), weights[key].shape[1]).contiguous()
        save_file(weights, path, {"format": "pt"})
    return copy


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama2", {}), ("qwen2", {"use_dora": True, "use_rslora": True}), ("qwen3", {"apply_lora_to_mlp": False})],
)
def test_qlora_equals_peft_on_the_dequantised_base(model_of, family, kind):
    folder, examples = model_of(family), random_tree(1)
    runner = loaded_runner(folder, quantize_base=True, plan=Plan(recompute="layer", microbatch_tokens=200), **kind)
    assert runner.model.model.layers["1"].mlp.up_proj.weight.nbytes == 96 * 34
    twin = peft_twin(runner, dequantised_copy(folder))
    expected = hf_log_probs(twin, examples)
    assert gap(loss_and_gradients(runner, examples)[1], hf_gradients(twin, -expected.mean())) < 1e-4
    Path("merged").mkdir()
    HFCheckpointer(folder).save_model(runner.model, Path("merged"), [2])
    with torch.no_grad():
        assert gap(hf_log_probs(hf_model("merged"), examples), expected) < 1e-4
        assert gap(hf_log_probs(peft_twin(runner, folder), examples), expected) > 3e-3  # on the unquantised base


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_dora_on_nf4_resumes_exactly_and_opens_as_it_was_trained(model_of, dtype):
    kind = ["model.use_dora=true", "model.quantize_base=true", "model.lora_dropout=0.1", f"dtype={dtype}"]
    kind += ["optimizer.lr=0.01", "lr_scheduler=null"]
    whole = train(model_of("qwen2"), *kind, "max_steps=4", "output_dir=whole")
    train(model_of("qwen2"), *kind)
    for change in ("model.quantize_base=false", "model.use_rslora=true"):
        assert "kind of adapter" in refused(
            "run", *job(model_of("qwen2"), *kind, change, "resume_from_checkpoint=true")
        )
    train(model_of("qwen2"), *kind, "max_steps=4", "resume_from_checkpoint=true")
    assert [step["loss"] for step in steps()] == [step["loss"] for step in steps("whole")]

    opened = describe_trained("out", None, "cpu", None)
    opened.load()
    assert opened.model.state_dict().keys() == whole.model.state_dict().keys()
    assert all(weight.equal(whole.model.get_parameter(key)) for key, weight in opened.model.named_parameters())
    assert cli("chat", "out", "--prompt", "hi", "--max-new-tokens", "3").exit_code == 0


def test_an_adapter_of_another_kind_is_refused(model_of):
    train(model_of("qwen2"), "model.use_rslora=true")
    message = refused("run", *job(model_of("qwen2"), "output_dir=next", "checkpointer.adapter_checkpoint=out"))
    assert "use_rslora=True" in message


def test_fp16_on_a_cpu_says_how_it_computes(model_of):
    assert "fp16 weights are computed in" in cli("check", *job(model_of("qwen2"), "dtype=fp16")).stderr


def test_loss_scaling_saves_small_gradients_and_backs_off_from_overflow(model_of):
    class Counted(ChunkedCrossEntropy):
        def __init__(self, count):
            self.count = lambda examples: count

    examples = random_examples([40])
    exact = loaded_runner(model_of("qwen2"), use_dora=True)
    half = loaded_runner(model_of("qwen2"), dtype="fp16", backend={"compute": torch.float16}, use_dora=True)

    def gradients(runner, count):
        return loss_and_gradients(runner, examples, Counted(count))[1]

    assert gap(gradients(half, 1e7), gradients(exact, 1e7)) < 0.05  # as in a step of ten million targets
    assert half.loss_scale.value == 2**16
    assert gap(gradients(half, 1), gradients(exact, 1)) < 0.05
    assert 1 < half.loss_scale.value < 2**16
    exact.forward_backward(exact.lay_out(examples), Counted(1e7))
    smallest_fp16 = torch.finfo(torch.float16).smallest_normal
    assert max(each.grad.abs().max() for each in exact.placement.trained.values()) < smallest_fp16  # so it took scaling
    assert gap(log_probs(half, examples), log_probs(exact, examples)) < 1e-2
