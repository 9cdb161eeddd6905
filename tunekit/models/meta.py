"""Meta's own release of a Llama, whose params.json stands for config.json."""

from pathlib import Path
from typing import Any

from tunekit.errors import UserError
from tunekit.text import read_json

PARAMS = "params.json"
_LLAMA_3_2 = {(2048, 16), (3072, 28)}  # width and layers. params.json says neither that they tie nor how they scale.


def model_settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """A model's config.json or generation_config.json, or nothing. The hub keeps Meta's files in original/."""
    for home in (folder, folder.resolve().parent) if folder.resolve().name == "original" else (folder,):
        if (home / name).is_file():
            return read_json(home / name)
    if name != "config.json" or not (path := folder / PARAMS).is_file():
        return {}
    try:
        return _config_of(read_json(path))
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"{path} does not describe a Llama ({error!r}). Restore the model's original file.") from error


def _config_of(params: dict[str, Any]) -> dict[str, Any]:
    width, step, base = params["dim"], params["multiple_of"], params.get("rope_theta", 10000.0)
    mlp_width = int((params.get("ffn_dim_multiplier") or 1) * int(8 * width / 3))
    scaled = bool(params.get("use_scaled_rope"))
    small = scaled and (width, params["n_layers"]) in _LLAMA_3_2
    scaling = {"rope_type": "llama3", "factor": 32.0 if small else 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 32000 if params.get("vocab_size", -1) == -1 else params["vocab_size"],  # Llama 2 leaves it out
        "max_position_embeddings": 131072 if scaled else {1e4: 4096, 1e6: 16384}.get(base, 8192),
        "hidden_size": width,
        "intermediate_size": -(-mlp_width // step) * step,
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params.get("n_kv_heads") or params["n_heads"],
        "rms_norm_eps": params["norm_eps"],
        "rope_theta": base,
        "rope_scaling": scaling | {"original_max_position_embeddings": 8192} if scaled else None,
        "tie_word_embeddings": small,
        "bos_token_id": None,  # or transformers would assume its own
        "eos_token_id": None,
    }
