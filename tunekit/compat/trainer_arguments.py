"""Translates the arguments of transformers' Trainer, which other systems pass on."""

from collections.abc import Mapping
from typing import Any

from tunekit.compat.reading import Section
from tunekit.config.node import COMPONENT

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit")
_SCHEDULES = {"constant": None} | {
    name: f"tunekit.optim.{name.partition('_')[0]}_with_warmup" for name in ("constant_with_warmup", "linear", "cosine")
}


def training_settings(arguments: Section, defaults: Mapping[str, Any], *, validates: bool) -> dict[str, Any]:
    """`defaults` are the other system's own learning_rate, lr_scheduler_type and warmup_ratio."""
    arguments.unread |= arguments.take("extra_args", dict, {})
    arguments.only("optim", *_ADAMW)
    arguments.only("report_to", "none", "[]", "['none']")
    arguments.ignore("tunekit cuts its own micro-batches", "per_device_eval_batch_size", "group_by_length")
    arguments.ignore("checkpoints go to the run's folder", "output_dir", "overwrite_output_dir")
    arguments.ignore("tunekit needs no workers", "dataloader_num_workers", "dataloader_pin_memory")
    logging_steps, max_steps = arguments.take("logging_steps", int, 500), arguments.take("max_steps", int, -1)
    settings = {
        "optimizer": {
            COMPONENT: "torch.optim.AdamW",
            "lr": arguments.take("learning_rate", float, defaults["learning_rate"]),
            "betas": [arguments.take("adam_beta1", float, 0.9), arguments.take("adam_beta2", float, 0.999)],
            "eps": arguments.take("adam_epsilon", float, 1e-8),
            "weight_decay": arguments.take("weight_decay", float, 0.0),
        },
        "lr_scheduler": _schedule(arguments, defaults),
        "clip_grad_norm": arguments.take("max_grad_norm", float, 1.0) or None,
        "batch_size": arguments.take("per_device_train_batch_size", int, 8),
        "gradient_accumulation_steps": arguments.take("gradient_accumulation_steps", int, 1),
        "epochs": arguments.take("num_train_epochs", int, 3),
        "max_steps": max_steps if max_steps > 0 else None,
        "seed": arguments.take("seed", int, 42),
        "log_every_n_steps": logging_steps,
        "save_every_n_steps": arguments.take("save_steps", int, 500),
        "keep_last_n_checkpoints": arguments.take("save_total_limit", int, 2),
    }
    arguments.only("save_strategy", "steps")
    for key in ("eval_strategy", "evaluation_strategy"):
        arguments.only(key, "steps", *([] if validates else ["no"]))
    if not validates:
        arguments.ignore("there is no evaluation data", "eval_steps")
    interval = arguments.take("eval_steps", int, logging_steps)
    return settings | ({"run_val_every_n_steps": interval} if validates else {})


def _schedule(arguments: Section, defaults: Mapping[str, Any]) -> dict[str, Any] | None:
    if (component := arguments.choose("lr_scheduler_type", _SCHEDULES, defaults["lr_scheduler_type"])) is None:
        arguments.ignore("the constant schedule never warms up", "warmup_steps", "warmup_ratio")
        return None
    ratio, steps = arguments.take("warmup_ratio", float, defaults["warmup_ratio"]), arguments.take("warmup_steps", int)
    return {
        COMPONENT: component,
        **({"num_warmup_steps": steps} if steps else {"warmup_ratio": ratio}),
        "start_at_zero": True,
    }
