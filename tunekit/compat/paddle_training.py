"""Translates PaddleNLP's file of fine-tuning parameters."""

from typing import Annotated, Any

from annotated_types import Gt

from tunekit.compat.reading import Section
from tunekit.compat.trainer_arguments import training_settings
from tunekit.config.node import COMPONENT

Node = dict[str, Any]
_TRAINER_DEFAULTS = {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_ratio": 0.0}
_SOURCE = {"source": "${base_model}"}
_NO_EFFECT = {
    "the search sets the plan": (
        *("tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree", "sharding"),
        *("recompute", "recompute_granularity", "per_device_train_batch_size", "gradient_accumulation_steps"),
    ),
    "tunekit cuts its own micro-batches": ("per_device_eval_batch_size", "eval_accumulation_steps"),
    "the final run always saves its result": ("benchmark", "autotuner_benchmark", "do_export"),
    "no batch is ever padded": ("zero_padding", "intokens", "pad_to_max_length"),
    "tunekit picks its own kernels": (
        *("use_flash_attention", "use_fused_rms_norm", "use_fused_rope", "fuse_attention_qkv", "fuse_attention_ffn"),
        *("tensor_parallel_config", "pipeline_parallel_config", "sharding_parallel_config", "tensor_parallel_output"),
    ),
    "frozen weights are held in dtype, and trained ones in fp32": ("fp16_opt_level", "amp_master_grad", "scale_loss"),
    "validation measures the loss": ("metric_for_best_model", "eval_with_do_generation"),
    "the last step is saved, and the best is kept as a checkpoint": ("load_best_model_at_end",),
    "tunekit has its own log and checkpoints": ("disable_tqdm", "skip_memory_metrics", "unified_checkpoint"),
}


def training_config(parameters: Section) -> Node:
    idle = {
        why: [key for key in keys if parameters.unread.pop(key, None) is not None] for why, keys in _NO_EFFECT.items()
    }
    if listed := "; ".join(f"{', '.join(keys)} ({why})" for why, keys in idle.items() if keys):
        parameters.ledger.notes.append(f"In {parameters.path}, these have no effect: {listed}.")
    parameters.only("do_train", True, 1)
    folder = parameters.take("dataset_name_or_path", str)
    lora, validates = parameters.take("lora", bool, False), parameters.take("do_eval", bool, False)
    bf16, fp16 = parameters.take("bf16", bool, False), parameters.take("fp16", bool, False)
    dataset = {
        COMPONENT: "tunekit.data.chat_dataset",
        "data_files": f"{folder.rstrip('/')}/train.json" if folder else "${sample:requests.jsonl}",
        "max_prompt_tokens": parameters.take("src_length", Annotated[int, Gt(0)], 1024),
    }
    held_out = dataset | {"data_files": f"{(folder or '.').rstrip('/')}/dev.json"}
    config = {
        "base_model": parameters.take("model_name_or_path", str, "Qwen/Qwen2.5-0.5B-Instruct"),
        "output_dir": parameters.take("output_dir", str, "${numbered:runs/paddle}"),
        "model": _adapter(parameters) if lora else {COMPONENT: "tunekit.models.full_decoder", **_SOURCE},
        "tokenizer": {
            COMPONENT: "tunekit.data.chat_tokenizer",
            **_SOURCE,
            "max_seq_len": parameters.take("max_length", int, 2048),
        },
        "checkpointer": {COMPONENT: "tunekit.checkpoint.HFCheckpointer", **_SOURCE},
        "dataset": dataset,
        **({"dataset_val": held_out} if validates else {}),
        "val_fraction": 0,
        "dtype": "bf16" if bf16 else "fp16" if fp16 else "fp32",
        "save_adapter_weights_only": lora,
    }
    if not lora:
        parameters.ignore("lora is off", "lora_rank", "rslora")
    return config | _trainer(parameters, validates)


def _adapter(parameters: Section) -> Node:
    rank = parameters.take("lora_rank", int, 8)
    parameters.only("rslora", False)
    return {
        COMPONENT: "tunekit.models.lora_decoder",
        **_SOURCE,
        "lora_attn_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "apply_lora_to_mlp": True,
        "lora_rank": rank,
        "lora_alpha": 2 * rank,
        "lora_dropout": 0.0,
    }


def _trainer(parameters: Section, validates: bool) -> Node:
    strategies = {name: name for name in ("no", "steps", "epoch")}
    saving = parameters.choose("save_strategy", strategies, "steps")
    evaluating = parameters.choose("evaluation_strategy", strategies, "no")
    if evaluating != "no" and not validates:
        parameters.ledger.inert.append(f"{parameters.path}.evaluation_strategy (do_eval is off)")
    settings = training_settings(parameters, _TRAINER_DEFAULTS, validates=validates and evaluating == "steps")
    if saving != "steps":
        settings["save_every_n_steps"] = None
        parameters.ledger.notes.append(f"In place of save_strategy '{saving}', save_every_n_minutes applies.")
    if validates and evaluating != "steps":
        parameters.ledger.notes.append("Validation runs each epoch or each fifth of the run.")
    return {key: value for key, value in settings.items() if key not in ("batch_size", "gradient_accumulation_steps")}
