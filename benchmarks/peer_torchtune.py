"""Runs one job with torchtune's own lora_finetune_single_device recipe, in its environment."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torchtune
from job import ALPHA, IGNORE, LEARNING_RATE, RANK, WEIGHT_DECAY, Job, StepLog


def tokenizer() -> SimpleNamespace:
    """The ids come ready-made, so the recipe needs only an id to pad with."""
    return SimpleNamespace(pad_id=0)


def dataset(_tokenizer: object, job_file: str, packed: bool) -> list[dict[str, Any]]:
    job = Job.load(job_file)
    examples = job.examples()
    if not packed:
        return [{"tokens": tokens, "labels": labels} for tokens, labels in examples]
    # torchtune's own packer fills packs greedily, which would move examples from one step to another.
    size = job.settings["batch_size"]
    groups = [examples[start : start + size] for start in range(0, len(examples), size)]
    if job.device == "cuda":  # flex attention is compiled for a length, so pad to one length as that packer does
        lengths = [sum(len(tokens) for tokens, _ in group) for group in groups]
        for group, length in zip(groups, lengths, strict=True):
            if gap := max(lengths) - length:
                group.append(([0] * gap, [IGNORE] * gap))
    return [
        {
            "tokens": torch.cat([torch.tensor(tokens) for tokens, _ in group]),
            "labels": torch.cat([torch.tensor([IGNORE, *labels[1:]]) for _, labels in group]),
            "input_pos": torch.cat([torch.arange(len(tokens)) for tokens, _ in group]),
            "seq_lens": torch.tensor([len(tokens) for tokens, _ in group]),
        }
        for group in groups
    ]


def metric_logger(job_file: str) -> SimpleNamespace:
    log = StepLog(Job.load(job_file))
    return SimpleNamespace(
        log_dict=lambda values, step: log.record(step, float(values["loss"])),
        log_config=lambda config: None,
        close=lambda: None,
    )


def describe_model(job: Job) -> tuple[dict[str, Any], str]:
    """The model component and the checkpointer's model type, from config.json."""
    hf = json.loads(Path(job.model, "config.json").read_text())
    rope = hf.get("rope_parameters") or hf.get("rope_scaling") or {}
    model = {
        "lora_attn_modules": ["q_proj", "v_proj", "output_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "vocab_size": hf["vocab_size"],
        "num_layers": hf["num_hidden_layers"],
        "num_heads": hf["num_attention_heads"],
        "num_kv_heads": hf["num_key_value_heads"],
        "embed_dim": hf["hidden_size"],
        "intermediate_dim": hf["intermediate_size"],
        "max_seq_len": job.settings["batch_size"] * max(len(tokens) for tokens, _ in job.examples()),
        "norm_eps": hf["rms_norm_eps"],
        "rope_base": rope.get("rope_theta") or hf["rope_theta"],
        "tie_word_embeddings": hf["tie_word_embeddings"],
    }
    if hf["model_type"] == "qwen2":
        return {"_component_": "torchtune.models.qwen2.lora_qwen2", **model}, "QWEN2"
    if hf["model_type"] == "llama":
        model["scale_factor"] = rope.get("factor", 1)
        return {"_component_": "torchtune.models.llama3_2.lora_llama3_2", **model}, "LLAMA3_2"
    sys.exit(f"torchtune is run on Llama and Qwen2 models only, not {hf['model_type']}; leave it out with --peers.")


def train(job_file: str) -> None:
    job = Job.load(job_file)
    settings, packed = job.settings, job.settings["padding_free"]
    model, model_type = describe_model(job)
    config = {
        "output_dir": job.output,
        "model": model,
        "tokenizer": {"_component_": "peer_torchtune.tokenizer"},
        "dataset": {"_component_": "peer_torchtune.dataset", "job_file": job_file, "packed": packed},
        "metric_logger": {"_component_": "peer_torchtune.metric_logger", "job_file": job_file},
        "checkpointer": {
            "_component_": "torchtune.training.FullModelHFCheckpointer",
            "checkpoint_dir": job.model,
            "checkpoint_files": sorted(path.name for path in Path(job.model).glob("model*.safetensors")),
            "model_type": model_type,
            "output_dir": job.output,
        },
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        "optimizer": {
            "_component_": "torch.optim.AdamW",
            "lr": LEARNING_RATE,
            "weight_decay": WEIGHT_DECAY,
            "fused": True,
        },
        "lr_scheduler": {
            "_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup",
            "num_warmup_steps": 0,
        },
        "batch_size": 1 if packed else settings["batch_size"],  # it counts packs
        "gradient_accumulation_steps": job.examples_per_step // settings["batch_size"],
        "epochs": 1,
        "max_steps_per_epoch": job.steps,
        "shuffle": False,
        "seed": 0,
        "device": job.device,
        "dtype": settings["dtype"],
        "compile": settings["compile"],
        "resume_from_checkpoint": False,
        "save_adapter_weights_only": True,
    }
    config_file = Path(job.output, "config.yaml")
    config_file.write_text(json.dumps(config))
    # The recipes are scripts beside the package, and `tune run` starts them in this same way.
    recipe = str(Path(torchtune.__file__).parent.parent / "recipes" / "lora_finetune_single_device.py")
    sys.argv = [recipe, "--config", str(config_file)]
    runpy.run_path(recipe, run_name="__main__")


if __name__ == "__main__":
    train(sys.argv[1])
