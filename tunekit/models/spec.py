"""A model's architecture, as config.json states it: in Hugging Face's terms where those suffice, else in its own."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from tunekit.errors import UserError
from tunekit.formats import migrated, stamp
from tunekit.models.meta import PARAMS, model_settings
from tunekit.modules.rope import Llama3Scaling, Rope
from tunekit.ops.delta_rule import Heads

Norm = Literal["rms", "layer", "low_precision_layer"]
OWN_FAMILY = "tunekit"


@dataclass(frozen=True)
class Recurrence:
    layers: frozenset[int]  # that have it in place of attention
    heads: Heads
    window: int  # tokens that the convolution spans


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str  # a key of FAMILIES, or OWN_FAMILY
    vocab_size: int  # the embedding's rows
    context: int  # positions
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    norm_eps: float
    rope: Rope | None
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    gated_attention: bool = False
    recurrence: Recurrence | None = None
    nested: bool = False  # in its files, it is the language model of one that also sees images
    norm: Norm = "rms"
    norm_offset: float = 0  # added to the weights of all norms but the recurrence's
    shared_norm: bool = False  # attention and the MLP have one between them
    parallel: bool = False  # they read the same input, through one norm
    alibi_bias_max: float | None = None
    attention_dropout: float = 0
    residual_dropout: float = 0
    embedding_dropout: float = 0
    init_std: float = 0.02

    @property
    def has_dropout(self) -> bool:
        return bool(self.attention_dropout or self.residual_dropout or self.embedding_dropout)


def _llama(config: Mapping[str, Any]) -> dict[str, Any]:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": config.get("mlp_bias", False)}


def _qwen2(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"qkv_bias": True}


def _qwen3(config: Mapping[str, Any]) -> dict[str, Any]:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias, "qk_norm": True, "head_size": config.get("head_dim", 128)}


def _qwen3_5(config: Mapping[str, Any]) -> dict[str, Any]:
    count, every = config["num_hidden_layers"], config.get("full_attention_interval", 4)
    kinds = config.get("layer_types") or [_LAYER_KINDS[(index + 1) % every > 0] for index in range(count)]
    if len(kinds) != count or not set(kinds) <= set(_LAYER_KINDS):
        raise KeyError(f"layer_types, with {' or '.join(_LAYER_KINDS)} for each of {count} layers")
    defaults = {"num_key_heads": 16, "num_value_heads": 32, "key_head_dim": 128, "value_head_dim": 128}
    recurrence = Recurrence(
        frozenset(index for index, kind in enumerate(kinds) if kind == "linear_attention"),
        Heads(*(config.get(f"linear_{key}", default) for key, default in defaults.items())),
        config.get("linear_conv_kernel_dim", 4),
    )
    own = {"head_size": config.get("head_dim", 256), "gated_attention": True, "norm_offset": 1}
    return _qwen3(config) | own | {"recurrence": recurrence}


# model_type: the class that transformers gives it, and the fields that set the family apart
FAMILIES: dict[str, tuple[str, Callable[[Mapping[str, Any]], dict[str, Any]]]] = {
    "llama": ("LlamaForCausalLM", _llama),
    "qwen2": ("Qwen2ForCausalLM", _qwen2),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _qwen3_5),
}
_NESTING = {"qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text")}  # the class, and its text_config's family
_LAYER_KINDS = "full_attention", "linear_attention"
# Settings that would change the result, with the one value that the decoder implements.
_FIXED = {"hidden_act": "silu", "use_sliding_window": False, "attention_dropout": 0, "attn_output_gate": True}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    if not (config := model_settings(folder)):
        raise UserError(f"{folder} has no config.json, nor Meta's {PARAMS}. Name a model's own folder.")
    return _spec_of(config, path)


def with_family(spec: ModelSpec) -> ModelSpec:
    """Where one of Hugging Face's families can state the architecture, it is of that one, so that others load it."""
    plain = replace(spec, attention_dropout=0, residual_dropout=0, embedding_dropout=0)  # those are only the run's
    named = [replace(plain, family=family) for family in FAMILIES] if spec.rope else []
    stated = (each.family for each in named if _spec_of(config_of(each), Path()) == each)
    return replace(spec, family=next(stated, OWN_FAMILY))


def config_of(spec: ModelSpec) -> dict[str, Any]:
    if spec.family == OWN_FAMILY or spec.rope is None:
        return {"model_type": OWN_FAMILY, **stamp("model"), "architecture": asdict(spec)} | {
            "max_position_embeddings": spec.context  # which tokenizers look for
        }
    return {
        "model_type": spec.family,
        "architectures": [FAMILIES[spec.family][0]],
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.context,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "intermediate_size": spec.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_eps,
        "rope_theta": spec.rope.base,
        "rope_scaling": spec.rope.scaling and {"rope_type": "llama3", **asdict(spec.rope.scaling)},
        "tie_word_embeddings": spec.tied,
        "attention_bias": spec.output_bias,
        "mlp_bias": spec.mlp_bias,
        "initializer_range": spec.init_std,
        "bos_token_id": None,  # or transformers would assume its own
        "eos_token_id": None,
    }


def _own_spec(config: Mapping[str, Any], path: Path) -> ModelSpec:
    config = migrated("model", config, path)
    try:
        given = config["architecture"]
        rope = given["rope"] and Rope(given["rope"]["base"])
        return ModelSpec(**given | {"rope": rope, "tied": config.get("tie_word_embeddings", given["tied"])})
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is not as tunekit wrote it ({error}). Restore the original config.json.") from error


def _spec_of(config: dict[str, Any], path: Path) -> ModelSpec:
    if config.get("model_type") == OWN_FAMILY:
        return _own_spec(config, path)
    if "moe" in str(config.get("model_type")):
        raise UserError(
            f"{path} describes a mixture-of-experts model ({config['model_type']}), which tunekit cannot train. "
            "Choose a dense one: its name has no count of active parameters, such as A3B."
        )
    outer, inner = _NESTING.get(config.get("model_type", ""), ("", ""))
    if outer and (config.get("architectures") or [outer]) == [outer]:
        text = {key: config[key] for key in config.keys() & {"quantization_config"}} | config.get("text_config", {})
        text |= {"model_type": inner, "architectures": None}
        tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
        return replace(_spec_of(text, path), nested=True, tied=tied)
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
    is_hybrid = family is _qwen3_5
    share = (config | rope).get("partial_rotary_factor") or (0.25 if is_hybrid else 1)
    for key, supported in (_FIXED if is_hybrid else _FIXED | {"partial_rotary_factor": 1}).items():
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
            "rope": replace(_read_rope(rope, path), share=share),
            "tied": config.get("tie_word_embeddings", False),
            "init_std": config.get("initializer_range", 0.02),
        }
        return ModelSpec(**shared | family(config))
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Restore the model's original config.json.") from error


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
