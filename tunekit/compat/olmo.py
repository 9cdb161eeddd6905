"""Translates an OLMo training config of June 2023. Values that depend on the machine stay unresolved."""

import re
from typing import Any

from tunekit.compat.reading import REQUIRED, Ledger, Section
from tunekit.config.node import COMPONENT
from tunekit.errors import UserError

Node = dict[str, Any]
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
# OLMo's keys that others often refer to, by their names here. Any other reference is replaced by its value.
_FOLLOWED = {"run_name": "run_name", "save_interval": "save_every_n_steps", "max_duration": "max_steps"}
_LOADER = ("num_workers", "pin_memory", "prefetch_factor", "persistent_workers", "timeout")
_SIZES = {
    "d_model": ("width", 768),
    "n_heads": ("heads", 12),
    "n_layers": ("layers", 12),
    "mlp_ratio": ("mlp_ratio", 4),
}


def is_olmo(values: Node) -> bool:
    return isinstance(model := values.get("model"), dict) and "d_model" in model and COMPONENT not in model


def translate(values: Node, ledger: Ledger) -> Node:
    top = Section(_with_references(values, values), "", ledger)
    model, data, tokenizer = top.section("model"), top.section("data"), top.section("tokenizer")
    length, rows = model.take("max_sequence_length", int, 1024), top.take("device_train_microbatch_size", int, 16)
    tokenizer.ignore("no text is cut in training", "truncate_direction")
    model.ignore("no batch is ever padded", "pad_token_id")
    config = {
        "run_name": top.verbatim("run_name", "olmo"),
        "output_dir": top.verbatim("save_folder", "${numbered:runs/${run_name}}"),
        "seed": top.verbatim("seed", 6198),
        "dry_run": top.verbatim("dry_run", False),
        "model": _model(model, length),
        "tokenizer": {
            COMPONENT: "tunekit.data.chat_tokenizer",
            "source": tokenizer.verbatim("identifier", "gpt2"),
            "max_seq_len": "${model.max_seq_len}",
            "eos_token_id": model.verbatim("eos_token_id", 50256),
            "chat_template": False,
        },
        "checkpointer": {COMPONENT: "tunekit.checkpoint.RandomWeights"},
        "dataset": {COMPONENT: "tunekit.data.token_files", "paths": _paths(data)},
        "drop_last": data.verbatim("drop_last", False),
        "one_pass": True,
        **_optimisation(top),
        "max_steps": top.verbatim("max_duration", 10000),
        "global_batch_size": top.verbatim("global_train_batch_size", 512),
        "dtype": top.choose("precision", {"amp_bf16": "bf16", "amp_fp16": "fp16", "fp32": "fp32"}, "fp32"),
        "compile": top.verbatim("compile") is not None,
        "plan": {"microbatch_tokens": rows * length, "shard_stage": 3},
        **_checkpoints(top),
        **_logging(top),
        **_evaluation(top),
    }
    if top.take("activation_checkpointing", bool, False):
        config["plan"]["recompute"] = "layer"
    if "${run_name}" not in str(config):
        ledger.inert.append("run_name (nothing refers to it)")
        del config["run_name"]
    ledger.notes.append(
        "Unlike OLMo, tunekit draws its own weights and order from the seed, drops only the last short step, and "
        "does not stop at a loss spike. It skips a step that is not finite, and stops after three."
    )
    return config


def _with_references(value: Any, root: Node, depth: int = 0) -> Any:
    if isinstance(value, dict):
        return {key: _with_references(item, root, depth) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, root, depth) for item in value]
    if not isinstance(value, str):
        return value

    def target(key: str) -> Any:
        found: Any = root
        for part in key.split("."):
            if not isinstance(found, dict) or part not in found or depth > 20:
                raise UserError(f"${{{key}}} refers to no setting of the file.")
            found = found[part]
        is_followed = key in _FOLLOWED and (key != "save_interval" or root.get("save_num_checkpoints_to_keep") != 0)
        return f"${{{_FOLLOWED[key]}}}" if is_followed else _with_references(found, root, depth + 1)

    whole = _REFERENCE.fullmatch(value)
    return target(whole[1]) if whole else _REFERENCE.sub(lambda match: str(target(match[1])), value)


def _model(model: Section, length: int) -> Node:
    alibi, rope = model.take("alibi", bool, False), model.take("rope", bool, False)
    if alibi == rope:
        model.refuse("alibi", "or else model.rope must be true: tunekit has no learned positions, and never uses both")
    model.only("activation_type", "swiglu")
    model.ignore("weights are drawn one tensor at a time", "init_device")
    model.ignore("tunekit picks its own kernels", "flash_attention")
    norms = {"default": "layer", "low_precision": "low_precision_layer"}
    return {
        COMPONENT: "tunekit.models.new_decoder",
        **{name: model.verbatim(key, default) for key, (name, default) in _SIZES.items()},
        "kv_heads": 1 if model.take("multi_query_attention", bool, False) else None,
        "vocab_size": model.verbatim("vocab_size", 50257),
        "embedding_size": model.verbatim("embedding_size", 50304),
        "max_seq_len": length,
        "positions": "alibi" if alibi else "rope",
        "alibi_bias_max": model.verbatim("alibi_bias_max", 8.0),
        "norm": model.choose("layer_norm_type", norms, "default"),
        "qk_norm": "all_heads" if model.take("attention_layer_norm", bool, False) else None,
        "block": model.choose("block_type", {"sequential": "sequential", "parallel": "parallel"}, "sequential"),
        "shared_norm": True,
        "bias": model.verbatim("include_bias", True),
        **{key: model.verbatim(key, 0.1) for key in ("attention_dropout", "residual_dropout", "embedding_dropout")},
        "init_std": model.verbatim("init_std", 0.02),
    }


def _paths(data: Section) -> Any:
    data.ignore("chunks are equally long", "pad_direction")
    data.ignore("files are memory-mapped, without workers", *_LOADER)
    return data.verbatim("paths", REQUIRED)


def _optimisation(top: Section) -> Node:
    optimizer, schedule = top.section("optimizer"), top.section("scheduler")
    schedule.only("name", "cosine_with_warmup")
    kinds = {"lionw": "tunekit.optim.LionW", "adamw": "torch.optim.AdamW", "adam": "torch.optim.Adam"}
    return {
        "optimizer": {
            COMPONENT: optimizer.choose("name", kinds, "lionw"),
            "lr": optimizer.verbatim("learning_rate", 1e-4),
            "weight_decay": optimizer.verbatim("weight_decay", 0.01),
            "betas": optimizer.verbatim("betas", [0.9, 0.95]),
        },
        "weight_decay_on": "linear" if optimizer.take("no_decay_norm_and_bias", bool, True) else "all",
        "lr_scheduler": {
            COMPONENT: "tunekit.optim.olmo_cosine",
            "num_warmup_steps": schedule.verbatim("t_warmup", 100),
            "num_training_steps": "${max_steps}",  # even if the data ends before that
            "t_max": schedule.verbatim("t_max"),
            "alpha_f": schedule.verbatim("alpha_f", 0.1),
        },
        "clip_grad_norm": top.verbatim("max_grad_norm"),
    }


def _checkpoints(top: Section) -> Node:
    """A count of -1 keeps all, and 0 leaves only the checkpoint at the end."""
    kept, whole = (top.take(f"save_num_{kind}checkpoints_to_keep", int, -1) for kind in ("", "unsharded_"))
    interval, whole_interval = top.verbatim("save_interval", 1000), top.verbatim("save_interval_unsharded")
    if top.unread.get("load_path"):
        top.ledger.notes.append("load_path must name a checkpoint of tunekit's. It cannot read OLMo's.")
    return {
        "save_every_n_steps": interval if kept else None,
        "save_every_n_minutes": None,
        "keep_last_n_checkpoints": kept if kept > 0 else None,
        "save_unsharded_every_n_steps": whole_interval if whole and whole_interval else "${max_steps}",
        "keep_last_n_unsharded": whole if whole > 0 else None,
        "save_overwrite": top.verbatim("save_overwrite", False),
        "load_path": top.verbatim("load_path"),
        "time_limit": top.verbatim("time_limit", "47.5h"),
    }


def _logging(top: Section) -> Node:
    config = {"speed_window": top.section("speed_monitor").verbatim("window_size", 100)}
    config["log_every_n_steps"] = top.verbatim("console_log_interval", 1)
    if "wandb" in top.unread:
        wandb = top.section("wandb")
        wandb.only("rank_zero_only", True)
        wandb.only("log_artifacts", False)
        wandb.ignore("log_every_n_steps sets it", "log_interval")
        given = {key: wandb.verbatim(key) for key in ("project", "name", "entity", "group", "tags")}
        labels = {key: value for key, value in given.items() if value is not None}
        config["metric_logger"] = {COMPONENT: "tunekit.training.WandBLogger", **labels}
    return config


def _evaluation(top: Section) -> Node:
    rows, batches = top.verbatim("device_eval_batch_size", 16), top.take("eval_subset_num_batches", int, -1)
    interval, evaluators = top.verbatim("eval_interval", 1000), []
    for number, given in enumerate(top.verbatim("evaluators", [])):
        entry = Section(given, f"evaluators.{number}", top.ledger)
        label, subset = entry.verbatim("label", REQUIRED), entry.take("subset_num_batches", int)
        limit = "${eval_max_batches}" if subset is None else subset if subset > 0 else None
        sizes = {"batch_size": entry.verbatim("device_eval_batch_size", "${eval_batch_size}"), "max_batches": limit}
        if entry.choose("type", {"lm": False, "downstream": True}, "lm"):
            node = {COMPONENT: "tunekit.evaluation.Downstream", "task": label, "source": "${downstream_dir}"}
        else:
            data = entry.section("data")
            node = {COMPONENT: "tunekit.evaluation.Perplexity", "label": label, "paths": _paths(data)}
            node["drop_last"] = data.verbatim("drop_last", False)
        evaluators.append(node | sizes)
    shared = {"eval_batch_size": rows, "eval_max_batches": batches if batches > 0 else None, "downstream_dir": None}
    used = {key: value for key, value in shared.items() if f"${{{key}}}" in str(evaluators)}
    return {"eval_every_n_steps": interval, **used, "evaluators": evaluators} if evaluators else {}
