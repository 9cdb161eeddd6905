"""The top-level keys: which exist, what they may hold, and the values that are filled in."""

import random
import re
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Lt

from tunekit.config.node import COMPONENT, Config
from tunekit.config.registry import check_arguments, check_components, check_type
from tunekit.config.search import check_search
from tunekit.errors import UserError, suggest
from tunekit.plan import DEVICE, Plan, share_count

CONFIG_VERSION = 1

_Count = Annotated[int, Gt(0)]
TYPES: dict[str, Any] = {
    "config_version": _Count,
    "base_model": str | None,
    "output_dir": str,
    "epochs": _Count,
    "max_steps": _Count | None,
    "max_steps_per_epoch": _Count | None,
    "batch_size": _Count,
    "gradient_accumulation_steps": _Count,
    "global_batch_size": _Count | None,
    "shuffle": bool,
    "drop_last": bool,
    "one_pass": bool,
    "dry_run": bool,
    "weight_decay_on": Literal["all", "linear"],
    "seed": Annotated[int, Ge(0), Lt(2**63)] | None,
    "start_date": Annotated[date, Gt(date(1971, 1, 1))] | None,  # a small number would read as seconds since 1970
    "val_fraction": Annotated[float, Ge(0), Lt(1)] | None,
    "run_val_every_n_steps": _Count | None,
    "metric_rows": _Count,
    "best_metric": str,
    "early_stopping_patience": _Count | None,
    "report_samples": Annotated[int, Ge(0)],
    "eval_every_n_steps": _Count | None,
    "resume_from_checkpoint": Literal["auto"] | bool,
    "save_every_n_steps": _Count | None,
    "save_every_n_minutes": Annotated[float, Gt(0)] | None,
    "keep_last_n_checkpoints": _Count | None,
    "save_unsharded_every_n_steps": _Count | None,
    "keep_last_n_unsharded": _Count | None,
    "load_path": str | None,
    "save_overwrite": bool,
    "time_limit": Annotated[float, Gt(0)] | str | None,
    "clip_grad_norm": Annotated[float, Gt(0)] | None,
    "device": str,
    "dtype": Literal["bf16", "fp16", "fp32", "auto"],
    "compile": bool,
    "enable_activation_checkpointing": bool | None,
    "enable_activation_offloading": bool,
    "plan": dict,
    "log_every_n_steps": _Count,
    "log_peak_memory_stats": bool,
    "speed_window": _Count | None,
    "save_adapter_weights_only": bool,
    "autotune": dict,
}
# The keys that hold components, with the number of positional arguments that recipes pass to each.
COMPONENTS = {
    "model": 0,
    "tokenizer": 0,
    "checkpointer": 0,
    "dataset": 1,
    "dataset_val": 1,
    "loss": 0,
    "optimizer": 1,
    "lr_scheduler": 1,
    "metric_logger": 0,
    "profiler": 0,
    "hooks": 0,
    "metrics": 0,
    "evaluators": 0,
    "export": 0,
}
# Those of one bundled recipe alone
RECIPE_COMPONENTS = {"ref_checkpointer": "dpo"} | dict.fromkeys(
    ("teacher_model", "teacher_checkpointer", "kd_loss"), "distill"
)
_TRAINING = ("model", "tokenizer", "checkpointer", "dataset", "optimizer")
_MAY_BE_LISTS = ("dataset", "dataset_val", "metric_logger", "hooks", "metrics", "evaluators", "export")
# Used while the config loads, so a recipe need not read them.
CONSUMED = frozenset({"config_version", "base_model", "batch_size", "gradient_accumulation_steps", "start_date"})


def with_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A node that names its own component replaces the default one; any other extends it."""
    merged = dict(values)
    for key, default in defaults.items():
        value = merged.setdefault(key, default)
        if isinstance(value, dict) and isinstance(default, dict):
            same = value.get(COMPONENT, default.get(COMPONENT)) == default.get(COMPONENT)
            merged[key] = default | value if same else value
    return merged


def check_keys(values: Iterable[str], legal: set[str]) -> None:
    for key in values:
        if key not in legal and key in RECIPE_COMPONENTS:
            raise UserError(
                f"'{key}' is a key of the recipe {RECIPE_COMPONENTS[key]}. Run that one, or remove the key."
            )
        if key not in legal:
            otherwise = f"`tunekit cat defaults` lists the keys. One of your own needs a ${{{key}}} that uses it."
            raise UserError(f"Unknown key '{key}'. {suggest(key, legal, otherwise)}")


def recipe_for(config: Mapping[str, Any]) -> str:
    """The bundled recipe that a config's keys call for. tunekit's keys and torchtune's tell it alike."""

    def component(key: str) -> str:
        return str(node.get(COMPONENT) if isinstance(node := config.get(key), dict) else node)

    if not config.keys() & {"optimizer", "dataset"}:
        if config.keys() & {"tasks", "evaluators"}:
            return "evaluate"
        if config.keys() & {"prompt", "prompts_file", "max_new_tokens"}:
            return "generate"
    if config.keys() & {"teacher_model", "teacher_checkpointer"}:
        return "distill"
    pairs = re.search(r"\.(preference|hh_rlhf_helpful|stack_exchanged?_paired)_dataset$", component("dataset"))
    if pairs or config.get("ref_checkpointer") or re.search(r"\.(DPO|IPO|RSO|SimPO|ORPO)(Loss)?$", component("loss")):
        return "dpo"
    return "lora_single_device" if "lora_" in component("model") else "full_single_device"


def settle(values: dict[str, Any], processes: int) -> Config:
    """Check resolved values, and fill in those that must be on record for the run to be repeated."""
    for key, annotation in TYPES.items():
        values[key] = check_type(values[key], annotation, key)
    if values["config_version"] > CONFIG_VERSION:
        raise UserError(f"config_version {values['config_version']} is from a later tunekit. Upgrade tunekit.")
    if values["seed"] is None:
        values["seed"] = random.SystemRandom().randrange(2**31)
    values["start_date"] = (values["start_date"] or date.today()).isoformat()
    values["plan"] = check_arguments(Plan, Config(values["plan"], "plan"))
    if values["global_batch_size"] is None:
        values["global_batch_size"] = implied_batch_size(values, processes)
    values["time_limit"] = _seconds(values["time_limit"], "time_limit")
    search = values["autotune"] = check_search(values["autotune"])
    search |= {key: _seconds(search[key], f"autotune.{key}") for key in ("max_time_per_task", "max_search_time")}
    if not re.fullmatch(DEVICE, values["device"]):
        raise UserError(f"device cannot be {values['device']!r}. Choose cpu, cuda, cuda:N, mps or auto.")
    for key in ("hooks", "metrics", "evaluators", "export"):
        values[key] = values[key] if isinstance(values[key], list) else list(filter(None, [values[key]]))
    # A recipe with keys of its own need not train. If it does ask for one of these, it is told that there is none.
    if values.keys() - TYPES.keys() - COMPONENTS.keys() and not (values["dataset"] or values["optimizer"]):
        values = {key: value for key, value in values.items() if value or key not in _TRAINING}

    for key, node in Config(values).items():
        check_components(node, COMPONENTS.get(key))
        if key in COMPONENTS:
            _check_is_component(key, node)
    return Config(values)


def implied_batch_size(values: Mapping[str, Any], processes: int) -> int:
    shares = share_count(Plan(**values["plan"]), processes)
    return int(values["batch_size"] * values["gradient_accumulation_steps"] * shares)


def _seconds(given: Any, key: str) -> float | None:
    limit: float | str | None = check_type(given, TYPES["time_limit"], key)
    if not isinstance(limit, str):
        return limit
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh])", limit):
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]]
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", limit):
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    raise UserError(f"{key} cannot be {limit!r}. Write seconds, or 90m, 1.5h or 01:30:00.")


def _check_is_component(key: str, node: Any) -> None:
    if key in (*_TRAINING, "loss") and not node:
        raise UserError(f"The config has no '{key}'. `tunekit cat qwen2_5_3b_lora` shows a complete config.")
    for item in node if isinstance(node, list) and key in _MAY_BE_LISTS else [node]:
        if node is not None and not (isinstance(item, Mapping) and COMPONENT in item):
            raise UserError(f"'{key}' must hold a '{COMPONENT}' key with the dotted path of a class or a function.")
