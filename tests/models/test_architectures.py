"""The options of `new_decoder`, against ai2-olmo, transformers and a plain computation."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from paths import STORED
from reference import gap, hf_model, load, log_probs, loss_and_gradients, random_examples, random_tree
from safetensors.torch import load_file

from tunekit import Example, Plan, TokenSequence, UserError
from tunekit.batch import build_batch
from tunekit.checkpoint import HFCheckpointer, RandomWeights
from tunekit.data import chat_tokenizer
from tunekit.generation import Sampling
from tunekit.generation.generator import Generator
from tunekit.losses import ChunkedCrossEntropy
from tunekit.models import full_decoder, new_decoder
from tunekit.modules.mixing import tree_mixing
from tunekit.ops.attention import tree_attention
from tunekit.ops.attention_bias import AttentionBias, alibi_slopes
from tunekit.ops.backend import choose_backend
from tunekit.parallel import Engine

CPU = choose_backend("cpu", "fp32")
SIZES = {"vocab_size": 640, "max_seq_len": 1000, "width": 24, "heads": 6, "layers": 2, "mlp_ratio": 4}
OLMO = {"qk_norm": "all_heads", "shared_norm": True}
ABLATION = OLMO | {"positions": "alibi", "kv_heads": 1, "norm": "low_precision_layer", "bias": True}


def runner_of(plan=None, **options):
    """With weights large enough that every part shows."""
    runner = load(Engine(new_decoder(**SIZES | options), plan, device="cpu", dtype="fp32"), RandomWeights())
    random = torch.Generator().manual_seed(0)
    for weight in runner.model.parameters():
        weight.data += torch.randn(weight.shape, generator=random) * 0.2
    return runner


@pytest.mark.parametrize(("case", "options"), [("ablation", ABLATION), ("rope", OLMO | {"norm": "layer"})])
def test_logits_and_gradients_match_ai2_olmo(case, options):
    recorded = load_file(STORED / "olmo/reference.safetensors")
    runner = runner_of(**options, vocab_size=45, embedding_size=48)
    for name, weight in runner.model.named_parameters():
        weight.data = recorded[f"{case}/weight/{name}"]
    examples = [Example([TokenSequence(row.numpy(), np.ones(len(row)))]) for row in recorded[f"{case}/tokens"]]
    batch = build_batch(examples)
    with torch.no_grad():
        logits = runner.model(batch, tree_mixing(batch, CPU), lambda logits, _: logits, CPU, "none")
    assert (logits - recorded[f"{case}/logits"]).abs().max() < 1e-4
    gradients = loss_and_gradients(runner, examples)[1]
    expected = {key.split("/")[2]: value for key, value in recorded.items() if key.startswith(f"{case}/gradient/")}
    assert gradients.keys() == expected.keys()
    assert max((gradients[key] - expected[key]).abs().max() for key in expected) < 1e-5
    assert gap(*(torch.cat([each[key].flatten() for key in expected]) for each in (gradients, expected))) < 1e-4


def test_a_parallel_block_feeds_one_normed_input_to_both_branches():
    runner = runner_of(block="parallel", positions="alibi", norm="layer", layers=1, tied=False)
    weights, (example,) = dict(runner.model.named_parameters()), random_examples([30])
    tokens, mask = torch.tensor(example.sequences[0].tokens).long(), example.sequences[0].mask

    def apply(name, x):
        weight, bias = (
            next((v for k, v in weights.items() if k.endswith(f"{name}.{kind}")), None) for kind in ("weight", "bias")
        )
        return F.layer_norm(x, [24], weight, bias) if "norm" in name else x @ weight.T

    x = weights["model.embed_tokens.weight"][tokens]
    normed = apply("input_layernorm", x)
    q, k, v = (apply(f"{name}_proj", normed).view(30, 6, 4).transpose(0, 1) for name in "qkv")
    distance = torch.arange(30)[:, None] - torch.arange(30)
    bias = (-distance * 2 ** (-8 * torch.arange(1, 7) / 6)[:, None, None]).masked_fill(distance < 0, -math.inf)
    mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(0, 1).flatten(1)
    x = x + apply("o_proj", mixed) + apply("down_proj", F.silu(apply("gate_proj", normed)) * apply("up_proj", normed))
    expected = -F.cross_entropy(apply("lm_head", apply("model.norm", x))[:-1], tokens[1:], reduction="none")
    assert gap(log_probs(runner, [example]), expected[mask[1:]]) < 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_alibi_counts_positions_and_not_places_in_the_tree(seed):
    plans = (
        Plan(recompute=["none", "product", "attention", "layer"][seed]),
        Plan(share_prefixes=False, microbatch_tokens=1),
    )
    shared, alone = (loss_and_gradients(runner_of(plan, **ABLATION), random_tree(seed)) for plan in plans)
    assert shared[0] == pytest.approx(alone[0], rel=1e-5)
    assert gap(*(torch.cat([each.flatten() for each in result[1].values()]) for result in (shared, alone))) < 1e-4


def test_alibi_in_the_fused_kernel_equals_the_portable_one():
    batch = build_batch(random_tree(1), multiple=128)
    q, k, v = (torch.randn(len(batch.tokens), heads, 16) for heads in (4, 2, 2))
    bias = AttentionBias(batch.positions, alibi_slopes(4, 8, CPU.device), 0)
    fused, portable = (tree_attention(batch, CPU.using(attention=form)) for form in ("flex", "reference"))
    with torch.no_grad():
        assert gap(fused(q, k, v, bias), portable(q, k, v, bias)) < 1e-5


def test_attention_dropout_drops_probabilities_and_its_gradient_follows():
    batch = build_batch(random_examples([150]))
    attend, bias = tree_attention(batch, CPU), AttentionBias(batch.positions, None, 0.25)
    q, k = (torch.randn(150, 1, 150, requires_grad=True) for _ in range(2))
    v = torch.randn(150, 1, 150, requires_grad=True)
    torch.manual_seed(0)
    kept = attend(q, k, torch.eye(150)[:, None], bias).detach() > 0  # the same draws show the mask
    assert float(kept.sum() / (150 * 151 / 2)) == pytest.approx(0.75, abs=0.02)
    torch.manual_seed(0)
    output = attend(q, k, v, bias)
    scores = (q[:, 0] @ k[:, 0].T / 150**0.5).masked_fill(torch.ones(150, 150).triu(1) > 0, -math.inf)
    expected = (scores.softmax(1) * kept / 0.75) @ v[:, 0]
    assert gap(output, expected) < 1e-5
    got, wanted = (torch.autograd.grad(each.square().sum(), (q, k, v)) for each in (output, expected))
    assert max(map(gap, got, wanted)) < 1e-4


@pytest.mark.parametrize("place", ["attention", "residual", "embedding"])
def test_each_dropout_acts_in_training_only_and_survives_recomputing(place):
    examples, results = random_examples([40, 70]), []
    for recompute in ("none", "layer"):
        runner = runner_of(Plan(recompute=recompute), **{f"{place}_dropout": 0.3})
        torch.manual_seed(0)
        results.append(loss_and_gradients(runner, examples))
    plain = loss_and_gradients(runner_of(), examples)
    assert gap(results[0][1], results[1][1]) < 1e-5
    assert gap(results[0][1], plain[1]) > 0.1
    objective = ChunkedCrossEntropy()
    assert runner.score(examples, objective)[0]["loss"] / objective.count(examples) == pytest.approx(plain[0])


def test_generation_with_a_cache_follows_alibi(model_of):
    runner = runner_of(**ABLATION | {"kv_heads": 2, "tied": False})
    generator = Generator(runner.model, CPU, chat_tokenizer(model_of("qwen2")))
    prompts = [list(range(5, 30)), [7, 8, 9]]
    for prompt, reply in zip(prompts, generator.continue_ids(prompts, Sampling(max_new_tokens=12)), strict=True):
        whole = [*prompt, *reply.tokens]
        batch = build_batch([Example([TokenSequence(whole, np.arange(len(whole)) >= len(prompt))])])
        with torch.no_grad():
            picked = runner.model(batch, tree_mixing(batch, CPU), lambda x, _: x.argmax(1), CPU, "none")
        assert picked.tolist() == reply.tokens
        assert len(set(reply.tokens)) > 2


@pytest.mark.parametrize(
    ("options", "family"),
    [
        ({}, "llama"),
        ({"bias": True, "tied": False}, "llama"),
        ({"qk_norm": "each_head"}, "qwen3"),
        (ABLATION, "tunekit"),
    ],
)
def test_a_saved_model_opens_again_and_in_transformers_where_it_can(options, family):
    runner, examples = runner_of(**options), random_examples([50])
    Path("saved").mkdir()
    RandomWeights().save_model(runner.model, Path("saved"), [2])
    assert json.loads(Path("saved/config.json").read_text())["model_type"] == family
    again = load(Engine(full_decoder("saved"), device="cpu", dtype="fp32"), HFCheckpointer("saved"))
    assert again.model.spec == runner.model.spec
    assert log_probs(again, examples).equal(log_probs(runner, examples))
    if family != "tunekit":
        tokens, mask = torch.tensor(examples[0].sequences[0].tokens).long(), examples[0].sequences[0].mask
        expected = -F.cross_entropy(hf_model("saved")(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        assert gap(log_probs(runner, examples), expected[mask[1:]]) < 1e-5
    assert new_decoder(**SIZES | options, residual_dropout=0.1).spec.family == family


def test_the_initialisation_is_olmos():
    model = new_decoder(**SIZES | ABLATION | {"width": 192, "layers": 8, "init_std": 0.05})
    RandomWeights().load(model, CPU.device, torch.bfloat16, seed=3)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            assert weight.unique().tolist() == [name.endswith("weight")]
        else:
            assert float(weight.detach().std()) == pytest.approx(0.05 / (4 if "down" in name else 1), rel=0.05)
    assert model.model.embed_tokens.weight.abs().max() > 4 * 0.05  # not truncated
    assert not model.model.layers["0"].mlp.up_proj.weight.equal(model.model.layers["1"].mlp.up_proj.weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, "must divide"),
        ({"kv_heads": 4}, "must divide"),
        ({"heads": 8}, "even"),
        ({"embedding_size": 9}, "below"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        new_decoder(**SIZES | options)
