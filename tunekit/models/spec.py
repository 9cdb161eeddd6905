"""A model's architecture, as read from Hugging Face's config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tunekit.errors import UserError
from tunekit.modules.rope import Llama3Scaling, Rope
from tunekit.text import read_json


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str  # a key of FAMILIES
    vocab_size: int
    context: int  # positions
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def _llama(config: Mapping[str, Any]) -> dict[str, Any]:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": config.get("mlp_bias", False)}


def _qwen2(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: Mapping[str, Any]) -> dict[str, Any]:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "qk_norm": True, "head_size": config.get("head_dim", 128)}


# model_type: the class that transformers gives it, and the fields that set the family apart
FAMILIES: dict[str, tuple[str, Callable[[Mapping[str, Any]], dict[str, Any]]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
}
# Settings that would change the result, with the one value that the decoder implements.
_FIXED = {"hidden_act": "silu", "use_sliding_window": False, "attention_dropout": 0, "partial_rotary_factor": 1}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    if not path.is_file():
        raise UserError(f"{folder} has no config.json. Name a model folder in Hugging Face's format.")
    config = read_json(path)
    architecture, family = FAMILIES.get(config.get("model_type", ""), ("", None))
    if family is None or (config.get("architectures") or [architecture]) != [architecture]:
        found = ", ".join(config.get("architectures") or ["a model"])
        raise UserError(
            f"{path} describes {found} of type '{config.get('model_type')}', which tunekit cannot train. "
            f"It supports {', '.join(name for name, _ in FAMILIES.values())}."
        )
    if "quantization_config" in config:
        raise UserError(f"{path} describes a quantised model. Train from the model's unquantised release.")
    rope = rope_parameters(config)
    for key, supported in _FIXED.items():
        if (value := (config | rope).get(key)) not in (None, supported):
            raise UserError(f"{path} sets {key} to {value!r}, but tunekit supports only {supported!r}.")
    try:
        heads = config["num_attention_heads"]
        shared = {
            "family": config["model_type"],
            "vocab_size": config["vocab_size"],
            "context": config.get("max_position_embeddings", 2048),
            "width": config["hidden_size"],
            "layers": config["num_hidden_layers"],
            "heads": heads,
            "kv_heads": config.get("num_key_value_heads") or heads,
            "head_size": config.get("head_dim") or config["hidden_size"] // heads,
            "mlp_width": config["intermediate_size"],
            "norm_eps": config.get("rms_norm_eps", 1e-6),
            "rope": _read_rope(rope, path),
            "tied": config.get("tie_word_embeddings", False),
        }
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Restore the model's original config.json.") from error
    return ModelSpec(**shared | family(config))


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE settings in the new layout, from that or from the old `rope_theta` and `rope_scaling`."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    base = config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", 10000.0)
    return {"rope_type": given.pop("type", "default"), "rope_theta": base} | given


def _read_rope(rope: Mapping[str, Any], path: Path) -> Rope:
    if rope["rope_type"] == "default":
        return Rope(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        return Rope(rope["rope_theta"], Llama3Scaling(*(rope[each.name] for each in fields(Llama3Scaling))))
    raise UserError(
        f"{path} asks for RoPE of type '{rope['rope_type']}', but tunekit supports only 'default' and 'llama3'. "
        "Train from a copy of the model without that scaling."
    )
