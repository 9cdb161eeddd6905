"""Records what torchtune 0.6.1's own recipes and weight conversion make of tiny models, for test_torchtune_parity.py.

    .venv-torchtune/bin/python tests/support/torchtune_reference.py tests/stored/torchtune/reference.safetensors

It needs an environment of its own: see benchmarks/torchtune-requirements.txt. The test runs the same configs.
"""

import json
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

STEPS, VOCABULARY, LONGEST, IGNORED = 20, 64, 40, -100
SHAPE = {"vocab_size": VOCABULARY, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
SHAPE |= {"intermediate_dim": 96, "max_seq_len": 128, "norm_eps": 1e-5}
CONFIG_JSON = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG_JSON |= {"hidden_size": 32, "intermediate_size": 96, "rms_norm_eps": 1e-5, "max_position_embeddings": 128}
CONFIG_JSON |= {"tie_word_embeddings": False}
SCALING = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
FAMILIES = {
    "llama3_1": {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **SCALING}},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6},
}
PARAMS_JSON = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": VOCABULARY, "multiple_of": 32}
PARAMS_JSON |= {"ffn_dim_multiplier": 1.1, "norm_eps": 1e-5, "rope_theta": 5e5, "use_scaled_rope": True}
ADAPTER = {"lora_attn_modules": ["q_proj", "k_proj", "v_proj", "output_proj"], "apply_lora_to_mlp": True}
ADAPTER |= {"lora_rank": 2, "lora_alpha": 6}
# The family, the recipe's first word and the checkpointer's format
CASES = ["llama3_1 lora HF", "qwen2 lora HF", "llama3_1 full HF", "qwen2 full HF", "llama3_1 lora Meta"]
LOSSES = []


def rows(_tokenizer):
    """Of unequal lengths and masks, so that a mean of means would show. They count upwards, which can be learnt."""
    result = []
    for number in range(4 * STEPS):
        tokens = [(7 * number + place * (1 + number % 2)) % VOCABULARY for place in range(9 + 11 * number % LONGEST)]
        prompt = 1 + number % 7
        result.append({"tokens": tokens, "labels": [IGNORED] * prompt + tokens[prompt:]})
    return result


def write_model(family, kind, weights, folder):
    folder.mkdir()
    if kind == "Meta":
        torch.save(weights, folder / "consolidated.00.pth")
        (folder / "params.json").write_text(json.dumps(PARAMS_JSON))
    else:
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIG_JSON | FAMILIES[family]))


def config_of(case, folder):
    family, method, kind = case.split()
    builder = f"torchtune.models.{family}.{'lora_' * (method == 'lora')}{family}"
    return {
        "output_dir": str(folder / "out"),
        "model": {"_component_": builder, **SHAPE, **(ADAPTER if method == "lora" else {})},
        "tokenizer": {"_component_": "torchtune_reference.tokenizer"},
        "dataset": {"_component_": "torchtune_reference.rows"},
        "checkpointer": {
            "_component_": f"torchtune.training.FullModel{kind}Checkpointer",
            "checkpoint_dir": str(folder / "base"),
            "checkpoint_files": ["consolidated.00.pth" if kind == "Meta" else "model.safetensors"],
            "model_type": "QWEN2" if family == "qwen2" else "LLAMA3",
            "output_dir": "${output_dir}",
        },
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 0.01, "weight_decay": 0.1},
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 4,
        },
        "metric_logger": {"_component_": "torchtune_reference.logger"},
        **{"batch_size": 2, "gradient_accumulation_steps": 2, "epochs": 1, "max_steps_per_epoch": None},
        **{"clip_grad_norm": 1.0, "shuffle": False, "seed": 0, "device": "cpu", "dtype": "fp32"},
        **dict.fromkeys(("compile", "resume_from_checkpoint", "optimizer_in_bwd"), False),
    }


def tokenizer():
    return SimpleNamespace(pad_id=0)


def logger():
    return SimpleNamespace(
        log_dict=lambda values, step: LOSSES.append(float(values["loss"])),
        log_config=lambda config: None,
        close=lambda: None,
    )


def random_weights(family):
    """In Hugging Face's names and layout, by torchtune's conversion."""
    from torchtune.models.convert_weights import tune_to_hf
    from torchtune.models.llama3_1 import llama3_1
    from torchtune.models.qwen2 import qwen2, qwen2_tune_to_hf

    model = (qwen2 if family == "qwen2" else llama3_1)(**SHAPE)
    weights = {key: torch.randn_like(value) * 0.2 + ("scale" in key) for key, value in model.state_dict().items()}
    weights = {key: value.bfloat16() for key, value in weights.items()}
    return weights, (qwen2_tune_to_hf if family == "qwen2" else tune_to_hf)(weights, 4, 2, 32)


def train(case, weights, folder):
    """The losses, and the adapter that the recipe starts from in PEFT's names."""
    import torchtune
    import torchtune_reference  # this file, as the config's components see it
    from omegaconf import OmegaConf
    from torchtune.models.convert_weights import tune_to_peft_adapter_weights

    family, method, kind = case.split()
    write_model(family, kind, weights, folder / "base")
    config = OmegaConf.create(config_of(case, folder))
    script = Path(torchtune.__file__).parent.parent / "recipes" / f"{method}_finetune_single_device.py"
    recipe = runpy.run_path(str(script))[f"{'LoRA' if method == 'lora' else 'Full'}FinetuneRecipeSingleDevice"](config)
    recipe.setup(config)
    adapter = {key: value.detach().clone() for key, value in getattr(recipe, "adapter_params", {}).items()}
    torchtune_reference.LOSSES.clear()
    recipe.train()
    adapter = tune_to_peft_adapter_weights(adapter, 4, 2, 32)
    return {f"adapter/{key}": each for key, each in adapter.items()} | {
        "losses": torch.tensor(torchtune_reference.LOSSES)
    }


if __name__ == "__main__":
    from torchtune.models.convert_weights import tune_to_meta

    torch.manual_seed(0)
    stored = {}
    for family in FAMILIES:
        native, stored[f"{family} HF"] = random_weights(family)
        if family != "qwen2":
            stored[f"{family} Meta"] = tune_to_meta(native)
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            stored[case] = train(case, stored[" ".join(case.split()[::2])], Path(scratch))
    tensors = {f"{name}/{key}": value for name, group in stored.items() for key, value in group.items()}
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, sys.argv[1])
