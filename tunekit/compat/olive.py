"""Translates an Olive recipe: one adapter pass, and the passes that take its result to ONNX."""

from typing import Annotated, Any

from annotated_types import Ge, Gt, Lt

from tunekit.compat.reading import REQUIRED, Section
from tunekit.compat.trainer_arguments import training_settings
from tunekit.config.node import COMPONENT
from tunekit.errors import UserError

Node = dict[str, Any]
_TRAINING = ("lora", "dora", "qlora")
# In the only order that works.
_LATER = ("MergeAdapterWeights", "OnnxConversion", "OrtTransformersOptimization", "ExtractAdapters", "ModelBuilder")
_DTYPES = {"auto": "auto", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_ATTENTION, _MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
# Where Olive's defaults differ from those of transformers' Trainer.
_TRAINER_DEFAULTS = {"learning_rate": 2e-4, "lr_scheduler_type": "constant", "warmup_ratio": 0.03}
_EXTERNAL_DATA = (
    *("save_as_external_data", "all_tensors_to_one_file", "external_data_name", "size_threshold", "convert_attribute"),
)


def is_olive(values: Node) -> bool:
    return "input_model" in values and "model" not in values


def translate(recipe: Section) -> Node:
    model = recipe.section("input_model")
    model.only("type", "HfModel")
    model.only("task", "text-generation-with-past", "text-generation")
    model.section("load_kwargs").ignore("tunekit has its own decoder", "attn_implementation", "trust_remote_code")
    recipe.ignore("tunekit caches only tokens", "cache_dir", "clean_cache", "cache_config")
    recipe.ignore("the output is always a run's folder", "workflow_id", "no_artifacts")
    recipe.ignore("tunekit has one level", "log_severity_level", "ort_log_severity_level", "ort_py_log_severity_level")
    recipe.ignore("it acts only with an evaluator", "evaluate_input_model")

    kind, training, later = _passes(recipe.section("passes"))
    systems = recipe.section("systems")
    devices = {name: _device(systems.section(name)) for name in list(systems.unread)}
    host, target = (_system(recipe, role, devices) for role in ("host", "target"))
    data = _data_configs(recipe, training)
    arguments = training.section("training_args")
    training.ignore("tunekit trains on one device", "device_map", "ephemeral_gpu_offload")
    training.ignore("fp32 products stay exact", "allow_tf32")
    return {
        "base_model": model.take("model_path", str, REQUIRED),
        "output_dir": recipe.take("output_dir", str, "models"),
        "model": _adapter(kind, training),
        "tokenizer": {COMPONENT: "tunekit.data.chat_tokenizer", "source": "${base_model}"},
        "checkpointer": {COMPONENT: "tunekit.checkpoint.HFCheckpointer", "source": "${base_model}"},
        **data,
        "val_fraction": 0,
        "enable_activation_checkpointing": arguments.take("gradient_checkpointing", bool, True),
        **training_settings(arguments, _TRAINER_DEFAULTS, validates="dataset_val" in data),
        "device": host or "auto",
        "dtype": training.choose("torch_dtype", _DTYPES, "auto"),
        "save_adapter_weights_only": "MergeAdapterWeights" not in later,
        "export": _onnx(
            later, "dora" if kind == "dora" else "lora", "auto" if host and host == target else target or "cpu"
        ),
    }


def _passes(passes: Section) -> tuple[str, Section, dict[str, Section]]:
    """The training pass's type and settings, and the later passes by type."""
    order = {name.lower(): 0 for name in _TRAINING} | {name.lower(): rank for rank, name in enumerate(_LATER, 1)}
    found: dict[int, tuple[str, Section]] = {}
    for label in list(passes.unread):
        each = passes.section(label)
        kind = each.take("type", str, REQUIRED)
        each.unread |= each.take("config", dict, {})  # the older layout
        if (rank := order.get(kind.lower())) is None or rank <= max(found, default=-1):
            supported = f"one of {', '.join(_TRAINING)}, then any of {', '.join(_LATER)}, in that order"
            passes.refuse(label, f"is a {kind} pass{'' if rank is None else ' out of order'}. tunekit runs {supported}")
            each.unread.clear()
        else:
            found[rank] = kind.lower(), each
    if 0 not in found:
        others = "".join(f"\n  {fault}" for fault in passes.ledger.refused)
        raise UserError(
            f"It has no {', '.join(_TRAINING[:-1])} or {_TRAINING[-1]} pass, so nothing is trained.{others}"
        )
    return *found.pop(0), {_LATER[rank - 1]: each for rank, (_, each) in found.items()}


def _device(system: Section) -> str | None:
    system.only("type", "LocalSystem")
    listed = system.take("accelerators", list[dict], [])
    if not listed:
        return None
    if len(listed) > 1:
        system.refuse("accelerators", "lists several, but tunekit supports one")
    accelerator = Section(listed[0], f"{system.path}.accelerators.0", system.ledger)
    providers = accelerator.take("execution_providers", list[str], [])
    if set(providers) - {"CUDAExecutionProvider", "CPUExecutionProvider"}:
        accelerator.refuse("execution_providers", f"is {providers}, but tunekit supports only CUDA and the CPU")
    by_provider = "gpu" if "CUDAExecutionProvider" in providers else "cpu"
    return str(accelerator.choose("device", {"cpu": "cpu", "gpu": "cuda"}, by_provider))


def _system(recipe: Section, role: str, devices: dict[str, str | None]) -> str | None:
    if isinstance(recipe.unread.get(role), dict):
        return _device(recipe.section(role))
    return recipe.choose(role, devices or {"a name under systems": None}, None) if role in recipe.unread else None


def _adapter(kind: str, training: Section) -> Node:
    targets = training.take("target_modules", list[str]) or (_ATTENTION + _MLP if kind == "qlora" else _ATTENTION[::2])
    if set(targets) - {*_ATTENTION, *_MLP, "lm_head"} or 0 < len({*targets} & {*_MLP}) < len(_MLP):
        supported = f"any of {', '.join(_ATTENTION)} and lm_head, and all or none of {', '.join(_MLP)}"
        training.refuse("target_modules", f"is {targets}, but tunekit adapts {supported}")
    if kind == "qlora":
        training.only("quant_type", "nf4")
        training.ignore("torch_dtype decides it", "compute_dtype")
        training.ignore("torchao always quantises the scales", "double_quant")
        training.ignore("the adapter always records it", "save_quant_config")
    if "alpha" in training.unread:
        training.ignore("alpha wins", "lora_alpha")
    return {
        COMPONENT: "tunekit.models.lora_decoder",
        "source": "${base_model}",
        "lora_attn_modules": [name for name in _ATTENTION if name in targets],
        "apply_lora_to_mlp": _MLP[0] in targets,
        "apply_lora_to_output": "lm_head" in targets,
        "lora_rank": training.take("r", Annotated[int, Gt(0)], 64),
        "lora_alpha": training.take("alpha", int | float, training.take("lora_alpha", int | float, 16)),
        "lora_dropout": training.take("lora_dropout", Annotated[float, Ge(0), Lt(1)], 0.05),
        "use_dora": kind == "dora",
        "use_rslora": training.take("use_rslora", bool, False),
        "quantize_base": kind == "qlora",
    }


def _data_configs(recipe: Section, training: Section) -> Node:
    listed = recipe.unread.pop("data_configs", [])
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise UserError("data_configs must be a list of objects.")
    named = {str(each.get("name")): each for each in listed}
    if len(named) < len(listed):
        recipe.refuse("data_configs", "has several entries of one name")
    data, used = {}, set()
    for key, native in (("train_data_config", "dataset"), ("eval_data_config", "dataset_val")):
        if isinstance(training.unread.get(key), dict):
            data[native] = _dataset(training.section(key))
        elif name := training.take(key, str, REQUIRED if native == "dataset" else None):
            if name not in named:
                raise UserError(f"{training.path}.{key} is '{name}', but no entry of data_configs has that name.")
            data[native] = _dataset(Section(named[name], f"data_configs.{name}", recipe.ledger))
            used.add(name)
    recipe.ledger.inert += [f"data_configs.{name} (no pass uses it)" for name in named if name not in used]
    if validation := data.get("dataset_val"):  # so that one override moves both
        shared = [key for key in ("source", "data_files") if validation[key] == data["dataset"][key]]
        validation |= {key: f"${{dataset.{key}}}" for key in shared}
    return data


def _dataset(config: Section) -> Node:
    config.take("name", str)
    config.only("type", "HuggingfaceContainer")
    load, text = config.section("load_dataset_config"), config.section("pre_process_data_config")
    text.only("chat_template", False)
    text.only("drop_short_sequences", False)
    text.ignore("nothing is padded", "pad_to_max_len", "padding_side", "use_attention_mask")
    text.ignore("tunekit picks its own", "processing_batch_size")
    if "text_template" in text.unread:
        text.ignore("text_template wins", "text_cols")
    columns = text.take("text_cols", str | list[str], "text")
    joined = " ".join(f"{{{name}}}" for name in ([columns] if isinstance(columns, str) else columns))
    return {
        COMPONENT: "tunekit.data.text_dataset",
        "source": load.take("data_name", str, REQUIRED),
        "data_files": load.take("data_files", str | list[str] | dict),
        "name": load.take("subset", str),
        "split": load.take("split", str, "validation"),
        "column_map": {"text": text.take("text_template", str, joined)},
        "frame": "{bos} {text} {eos}" if text.take("add_special_tokens", bool, True) else "{text}",
        "separator": text.take("joiner", str, "\n\n"),
        "join": text.choose("strategy", {"join": True, "line-by-line": False}, "join"),
        "block_size": text.take("max_seq_len", int, 1024),
        "max_blocks": text.take("max_samples", int),
    }


def _onnx(passes: dict[str, Section], kind: str, provider: str) -> list[Node]:
    """The ONNX passes are one export, whose result is that of the last of them."""
    after = [passes[name] for name in _LATER[2:] if name in passes]
    if (conversion := passes.get("OnnxConversion")) is None:
        for each in after:
            each.refuse("type", "needs an OnnxConversion pass before it")
        return []
    for each in (conversion, *after):
        each.ignore("weights get a file of their own above 2 GB", *_EXTERNAL_DATA)
    dtype = conversion.choose("torch_dtype", {"float32": "fp32", "float16": "fp16"}, "float32")
    conversion.only("target_opset", 20)
    conversion.ignore("tracing needs no device", "device")
    for key, why in (
        ("use_dynamo_exporter", "it is the only one"),
        ("save_metadata_for_token_generation", "always on"),
    ):
        if not conversion.take(key, bool, True):
            conversion.ledger.inert.append(f"{conversion.path}.{key} ({why})")
    merged = conversion.take("merge_adapter_weights", bool, False) or "MergeAdapterWeights" in passes

    if optimisation := passes.get("OrtTransformersOptimization"):
        optimisation.only("model_type", "gpt2")
        optimisation.only("opt_level", 0)
        optimisation.only("use_gqa", False)
        optimisation.ignore("the model gives it", "num_heads", "num_key_value_heads", "hidden_size")
        keeps_types = optimisation.take("keep_io_types", bool, True)
        if optimisation.take("float16", bool, False):
            if keeps_types and dtype == "fp32":
                optimisation.refuse("keep_io_types", "must be false: an fp16 graph has fp16 inputs and outputs")
            dtype = "fp16"
    if extraction := passes.get("ExtractAdapters"):
        if merged:
            conversion.ledger.inert.append(f"{extraction.path} (the adapter is merged before it)")
        extraction.only("adapter_type", kind)
        extraction.only("save_format", "onnx_adapter")
        for key in ("make_inputs", "dynamic_lora_r", "optional_inputs"):
            extraction.only(key, True)
    elif not merged:
        conversion.ledger.notes.append("With no ExtractAdapters pass, the adapter is merged into the ONNX graph.")
    if builder := passes.get("ModelBuilder"):
        builder.choose("metadata_only", {True: True}, False)
        builder.only("precision", dtype)
    step = {"dtype": dtype, "provider": provider, "merge": merged or not extraction, "optimize": bool(optimisation)}
    return [{COMPONENT: "tunekit.export.ONNX", **step}]
