"""Writes a model of a published shape with random weights, and an adapter: `gpu_models.py NAME FOLDER DEVICE`."""

import json
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RANK, ALPHA = 16, 32
_KEYS = "model_type", "hidden_size", "intermediate_size", "num_hidden_layers"
_KEYS += "num_attention_heads", "num_key_value_heads", "tie_word_embeddings"
MODELS = {
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, True),
    "Qwen2.5-3B": ("qwen2", 2048, 11008, 36, 16, 2, True),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, False),
}
_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
Shapes = dict[str, tuple[int, ...]]


def config_of(name: str, device: str) -> dict[str, Any]:
    """A CPU only rehearses, so it gets a tiny model of the same family."""
    config = dict(zip(_KEYS, MODELS[name], strict=True))
    config |= {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 32768, "dtype": "bfloat16"}
    config |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6}
    return config | (_TINY if device == "cpu" else {})


def projections(config: dict[str, Any]) -> Shapes:
    width, mlp = config["hidden_size"], config["intermediate_size"]
    queries, keys = (config["head_dim"] * config[each] for each in ("num_attention_heads", "num_key_value_heads"))
    return {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }


def shards(config: dict[str, Any]) -> list[Shapes]:
    width, linear = config["hidden_size"], projections(config)
    layer = {f"{name}.weight": shape for name, shape in linear.items()}
    layer |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{each}_norm.weight": (config["head_dim"],) for each in "qk"}
    else:
        layer |= {f"self_attn.{each}_proj.bias": linear[f"self_attn.{each}_proj"][:1] for each in "qkv"}
    table = config["vocab_size"], width
    return [
        {"model.embed_tokens.weight": table, "model.norm.weight": (width,)},
        *([] if config["tie_word_embeddings"] else [{"lm_head.weight": table}]),
        *({f"model.layers.{n}.{key}": layer[key] for key in layer} for n in range(config["num_hidden_layers"])),
    ]


def adapter_shapes(config: dict[str, Any]) -> Shapes:
    return {
        f"base_model.model.model.layers.{n}.{name}.lora_{half}.weight": shape
        for n in range(config["num_hidden_layers"])
        for name, (outputs, inputs) in projections(config).items()
        for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }


def write_shard(path: Path, shapes: Shapes, device: str) -> None:
    """Each tensor depends only on its name, so that a later part gets the same model. A GPU draws them in no time."""
    import torch  # not at the top: the process that starts the runs reads the tables above
    from safetensors.torch import save_file

    tensors = {}
    for key, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        # Every product keeps its input's scale, which for tiny models too makes a wrong mask or adapter show.
        std = 0.02 if len(shape) == 1 or "lora_B" in key else shape[1] ** -0.5
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        tensors[key] = empty.normal_(float("norm" in key), std, generator=generator).cpu()
    save_file(tensors, path, {"format": "pt"})


def write_model(name: str, folder: Path, device: str) -> None:
    import torch
    from tokenizers import Tokenizer, models

    config, adapter = config_of(name, device), folder / "adapter"
    adapter.mkdir(parents=True, exist_ok=True)
    parts = shards(config)
    files = {f"model-{n:05}-of-{len(parts):05}.safetensors": shapes for n, shapes in enumerate(parts, 1)}
    torch.empty(1, device=device)  # starts CUDA before the threads race to
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: write_shard(folder / file, files[file], device), files))
    index = {"metadata": {}, "weight_map": {key: file for file, shapes in files.items() for key in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    # B is not zero, as it would be in a new adapter, so that A has a gradient and the loss depends on both.
    write_shard(adapter / "adapter_model.safetensors", adapter_shapes(config), device)
    targets = [each.partition(".")[2] for each in projections(config)]
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(lora))

    # The data is token ids already, but tunekit's Trainer takes a tokenizer.
    Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))  # last, since it marks the folder as whole


if __name__ == "__main__":
    write_model(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
