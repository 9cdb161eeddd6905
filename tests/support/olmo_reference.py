"""Records what ai2-olmo 0.6.0 computes for a tiny model, in tunekit's names, for tests/models/test_architectures.py.

    python tests/support/olmo_reference.py UNPACKED_WHEEL tests/stored/olmo/reference.safetensors

That package pins NumPy 1, so it cannot be installed beside the other references.
"""

import enum
import importlib
import sys
import types

import torch
from safetensors.torch import save_file

SIZES = {"d_model": 24, "n_heads": 6, "n_layers": 2, "mlp_ratio": 4, "vocab_size": 45, "embedding_size": 48}
CASES = {
    "ablation": {"alibi": True, "multi_query_attention": True, "layer_norm_type": "low_precision"},
    "rope": {"rope": True, "include_bias": False, "bias_for_layer_norm": True, "layer_norm_type": "default"},
}


def import_olmo(wheel):
    """Only its model, without the cloud clients that its `util` module imports."""
    package, util = types.ModuleType("olmo"), types.ModuleType("olmo.util")
    package.__path__, util.StrEnum = [f"{wheel}/olmo"], enum.StrEnum
    sys.modules |= {"olmo": package, "olmo.util": util}
    return importlib.import_module("olmo.model")


def renamed(values, kv):
    result = {"model.embed_tokens.weight": values["transformer.wte.weight"]}
    for key, value in values.items():
        *_, module, kind = parts = key.split(".")
        prefix = f"model.layers.{parts[2]}." if "blocks" in key else "model."
        pieces = {
            "att_proj": lambda: zip(("q_proj", "k_proj", "v_proj"), value.split([24, kv, kv]), strict=True),  # noqa: B023
            "ff_proj": lambda: zip(("up_proj", "gate_proj"), value.chunk(2), strict=True),  # noqa: B023
        }
        plain = {"attn_out": "o_proj", "ff_out": "down_proj", "ln_f": "norm", "attn_norm": "input_layernorm"}
        for name, piece in pieces[module]() if module in pieces else [(plain.get(module, module), value)]:
            owner = "mlp." if module.startswith("ff_") else "self_attn." * (name[1] == "_")
            if module != "wte":
                result[f"{prefix}{owner}{name}.{kind}"] = piece.detach().clone()
    return result


def record(olmo, options):
    dropouts = dict.fromkeys(("attention_dropout", "residual_dropout", "embedding_dropout"), 0.0)
    common = {"attention_layer_norm": True, "max_sequence_length": 160, "init_device": "cpu"}
    model = olmo.OLMo(olmo.ModelConfig(**SIZES, **dropouts, **common, **options))
    for block in model.transformer.blocks:
        block.ff_norm = block.attn_norm  # the model of June 2023 has one norm for both
    for name, weight in model.named_parameters():  # norms and biases too, so that skipping one shows
        weight.data = torch.randn_like(weight) * 0.2 + (weight.ndim == 1 and name.endswith("weight"))
    tokens = torch.randint(45, (2, 150))
    logits = model(tokens).logits[:, :-1].flatten(0, 1)
    torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
    kv = 4 if options.get("multi_query_attention") else 24
    weights = renamed(dict(model.named_parameters()), kv)
    gradients = renamed({name: weight.grad for name, weight in model.named_parameters()}, kv)
    named = {f"weight/{key}": value for key, value in weights.items()}
    return named | {f"gradient/{key}": value for key, value in gradients.items()} | {"tokens": tokens, "logits": logits}


if __name__ == "__main__":
    torch.manual_seed(0)
    olmo = import_olmo(sys.argv[1])
    tensors = {f"{case}/{key}": value for case in CASES for key, value in record(olmo, CASES[case]).items()}
    save_file({key: value.detach().contiguous() for key, value in tensors.items()}, sys.argv[2])
