"""Translates a torchtune config, by table. Every key is carried over, reported as having no effect, or refused."""

import re
from typing import Any

from tunekit.compat import torchtune_data
from tunekit.compat.torchtune_rule import Node, Rule
from tunekit.config.node import COMPONENT, join, leaves
from tunekit.disk import user_path
from tunekit.errors import UserError, suggest

_PREFIX = "torchtune."


def _model_source(node: Node, config: Node) -> None:
    checkpointer = config["checkpointer"] if isinstance(config["checkpointer"], dict) else {}
    if "source" not in node:
        node["source"] = checkpointer.get("source") or _local(checkpointer.get("checkpoint_dir"))


def _checkpoint_paths(node: Node, config: Node) -> None:
    node["source"] = _local(node.get("source"))
    if node.get("output_dir") == config["output_dir"]:
        del node["output_dir"]
    if isinstance(pattern := node.get("checkpoint_files"), dict):
        node["checkpoint_files"] = _shard_names(pattern)


def _shard_names(pattern: Node) -> list[str]:
    name, last = str(pattern.get("filename_format")), str(pattern.get("max_filename"))
    if len(pattern) != 2 or not re.fullmatch(r"[^{}]*(\{\}[^{}]*){2}", name) or not re.fullmatch("[0-9]{1,6}", last):
        raise UserError(
            "checkpointer.checkpoint_files must be a list, or hold just a filename_format such as "
            "model-{}-of-{}.safetensors and a max_filename such as 00002."
        )
    return [name.format(str(number).zfill(len(last)), last) for number in range(1, int(last) + 1)]


def _profiler_folder(node: Node, config: Node) -> None:
    """Left at its default, the folder follows `output_dir` when the saved config runs again."""
    if node.get("output_dir") == f"{config['output_dir']}/profiling_outputs":
        del node["output_dir"]


def _local(folder: Any) -> str:
    """torchtune reads only folders, so the name must not be taken for a hub id."""
    if not folder:
        raise UserError("A torchtune config finds its model through checkpointer.checkpoint_dir. Set that key.")
    return str(user_path(str(folder)).absolute())


def _variants(*sizes: str) -> list[str]:
    return [f"{size}_{kind}" for size in sizes for kind in ("base", "instruct")]


_SIZES = {
    "llama2": ["7b", "13b", "70b"],
    "llama3": ["8b", "70b"],
    "llama3_1": ["8b", "70b", "405b"],
    "llama3_2": ["1b", "3b"],
    "llama3_3": ["70b"],
    "qwen2": ["0_5b", "1_5b", "7b"],
    "qwen2_5": ["0_5b", "3b", *_variants("1_5b", "7b", "14b", "32b", "72b")],
    "qwen3": ["32b", *_variants("0_6b", "1_7b", "4b", "8b", "14b")],
}
_MODEL = Rule(
    "tunekit.models.lora_decoder",
    finish=_model_source,
    remark="the architecture comes from the checkpoint's config.json, and adapters are fp32",
)
_LOSS = Rule(
    "tunekit.losses.ChunkedCrossEntropy",
    inert={"num_output_chunks": "the head picks its own chunks", "ignore_index": "a mask marks the targets"},
)
RULES: dict[str, Rule] = {
    **{f"models.{family}.lora_{family}_{size}": _MODEL for family, sizes in _SIZES.items() for size in sizes},
    **torchtune_data.RULES,
    "training.FullModelHFCheckpointer": Rule(
        "tunekit.checkpoint.HFCheckpointer",
        renamed={"checkpoint_dir": "source"},
        inert={"model_type": "config.json gives it", "safe_serialization": "weights are always safetensors"},
        off_only=("recipe_checkpoint", "adapter_checkpoint"),
        finish=_checkpoint_paths,
    ),
    "modules.loss.CEWithChunkedOutputLoss": _LOSS,
    "modules.loss.LinearCrossEntropyLoss": _LOSS,
    "training.lr_schedulers.get_cosine_schedule_with_warmup": Rule(
        "tunekit.optim.cosine_with_warmup",
        inert=dict.fromkeys(("num_training_steps", "last_epoch"), "the run decides it"),
        added={"start_at_zero": True},
    ),
    "training.metric_logging.WandBLogger": Rule("tunekit.training.WandBLogger", added={"project": "torchtune"}),
    "training.metric_logging.TensorBoardLogger": Rule(
        "tunekit.training.TensorBoardLogger", inert={"organize_logs": "each run has its own folder"}
    ),
    "training.metric_logging.DiskLogger": Rule(
        None, inert=dict.fromkeys(("log_dir", "filename", "output_fmt"), "metrics go to metrics.jsonl")
    ),
    "training.metric_logging.StdoutLogger": Rule(None),
    "training.setup_torch_profiler": Rule(
        "tunekit.training.Profiler", added={"enabled": False}, off_only=("xpu", "hpu"), finish=_profiler_folder
    ),
}
# Keys of torchtune's other recipes and features, named so that they are not taken for misspellings.
_UNSUPPORTED = (
    *("batch_size_val", "collate_fn", "cudnn_deterministic_mode", "enable_async_checkpointing", "low_cpu_ram"),
    *("ac_mode", "ac_option", "enable_fp8_training", "quantizer", "resize_token_embeddings"),
    *("custom_sharded_layers", "fsdp", "fsdp_cpu_offload", "fsdp_reshard_after_forward", "context_parallel_dim"),
    *("data_parallel_replicate_dim", "data_parallel_shard_dim", "tensor_parallel_dim", "tensor_parallel_plan"),
    *("kd_loss", "kd_ratio", "ref_checkpointer", "teacher_checkpointer", "teacher_model"),
)
_TOP_LEVEL = Rule(
    None,
    inert={"log_level": "tunekit has one level", "optimizer_in_bwd": "it saves little memory with adapters"},
    off_only=_UNSUPPORTED,
)
KEYS = (*_TOP_LEVEL.inert, *_TOP_LEVEL.off_only)
DEFAULTS: Node = {"gradient_accumulation_steps": 1, "val_fraction": 0}  # where torchtune's differ from tunekit's


def is_torchtune(config: Node) -> bool:
    return any(keys[-1] == COMPONENT and str(value).startswith(_PREFIX) for keys, value in leaves(config))


def translate(config: Node) -> tuple[Node, list[str]]:
    """The native form of a resolved config, and what to tell the user about it."""
    if not is_torchtune(config):
        return config, []
    inert: list[str] = []
    remarks: dict[str, None] = {}

    def arguments(node: Node, rule: Rule, path: str) -> Node:
        native = {}
        for key, value in node.items():
            if key in rule.off_only and value:
                raise UserError(f"{join(path, key)}: tunekit does not support this torchtune setting. Remove it.")
            if key in rule.off_only or key in rule.inert:
                inert.append(f"{join(path, key)} ({rule.inert.get(key, 'it is off')})")
            elif key != COMPONENT:
                native[rule.renamed.get(key, key)] = convert(value, join(path, key))
        return native

    def convert(value: Any, path: str) -> Any:
        if isinstance(value, list):
            items = [convert(item, join(path, index)) for index, item in enumerate(value)]
            # A logger that tunekit has no need of leaves no gap.
            return [item for item, old in zip(items, value, strict=True) if item is not None or old is None]
        if not isinstance(value, dict):
            return value
        if not str(value.get(COMPONENT)).startswith(_PREFIX):
            return {key: convert(item, join(path, key)) for key, item in value.items()}
        if (rule := RULES.get(name := value[COMPONENT].removeprefix(_PREFIX))) is None:
            advice = suggest(_PREFIX + name, [_PREFIX + each for each in RULES])
            raise UserError(f"{join(path, COMPONENT)}: tunekit does not support {_PREFIX}{name}. {advice}")
        native = arguments(value, rule, path)
        if rule.component is None:
            if unknown := next(iter(native), None):
                raise UserError(f"Unknown key '{join(path, unknown)}': {name} has no such argument. Remove it.")
            return None
        native = {COMPONENT: rule.component, **rule.added, **native}
        if rule.finish:
            rule.finish(native, config)
        if rule.remark:
            remarks[rule.remark] = None
        return native

    native = arguments(config, _TOP_LEVEL, "")
    notes = [f"This is a torchtune config. Unlike in torchtune, {'; '.join(remarks)}."] if remarks else []
    return native, notes + ([f"These keys have no effect: {', '.join(inert)}."] if inert else [])
