"""Fills a decoder from a Hugging Face model, and writes the result for PEFT and for transformers."""

import copy
import math
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from tunekit.adapters.swap import adapters
from tunekit.checkpoint.peft import check_adapter, file_keys, needs_nf4, write_adapter
from tunekit.checkpoint.weights import WeightFiles, own_name, stored_name, write_weights
from tunekit.disk import user_path
from tunekit.errors import UserError
from tunekit.hub import model_folder
from tunekit.models.decoder import Decoder
from tunekit.models.meta import model_settings
from tunekit.models.spec import OWN_FAMILY, rope_parameters
from tunekit.modules.linear import Linear
from tunekit.ops.formats import DENSE
from tunekit.terminal import warn
from tunekit.text import write_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Fetch = Callable[[str], Tensor]  # a whole parameter by its name, for a model that is itself on the meta device
_UNUSED = "model.visual.", "mtp."  # Qwen3.5's vision tower, and its head for drafting tokens
_PROCESSORS = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"
_ALWAYS_FP32 = ".A_log"  # as it is published: a logarithm, whose rounding would change how fast the state decays


class HFCheckpointer:
    """`source` is a hub id or a folder. `checkpoint_files` names its weight files, where no index does.

    The files are safetensors, or torch's .bin, .pt or .pth. A folder may also hold Meta's own release of a Llama.
    `adapter_checkpoint` is an adapter, a checkpoint or a finished run, whose adapter the new run starts from.
    `output_dir` puts `adapter/` and `model/` somewhere other than the run's folder.
    """

    reads_files = True

    def __init__(
        self,
        source: str | Path,
        *,
        checkpoint_files: list[str] | None = None,
        adapter_checkpoint: str | Path | None = None,
        output_dir: str | Path | None = None,
    ) -> None:
        self.source = source
        self.output_dir = None if output_dir is None else user_path(output_dir)
        self.first_adapter = None if adapter_checkpoint is None else user_path(adapter_checkpoint)
        if self.first_adapter and (self.first_adapter / "adapter").is_dir():
            self.first_adapter /= "adapter"
        self.fingerprint: str | None = None  # of the weights as stored, once they are loaded
        self._names = checkpoint_files

    @cached_property
    def files(self) -> WeightFiles:
        return WeightFiles(model_folder(self.source, weights=True), self._names)

    @property
    def base(self) -> str:
        """The hub id, or the folder's whole path."""
        local = user_path(self.source)
        return str(local.resolve() if local.is_dir() else self.source)

    def check(self, model: Decoder) -> None:
        """Compare the files' headers with the model."""
        if self.first_adapter:
            check_adapter(model, self.first_adapter)
        wanted = base_shapes(model)
        # Some Llama 2 files store RoPE's frequencies, and some tied models a copy of the embedding.
        found = {key: shape for key, shape in self.files.shapes.items() if not key.endswith("rotary_emb.inv_freq")}
        for key in [*self.unused(model), *[HEAD] * model.spec.tied]:
            found.pop(key, None)
        faults = {
            "missing": [key for key in wanted if key not in found],
            "unexpected": [key for key in found if key not in wanted],
            "of the wrong shape": [
                f"{key} {found[key]}, not {shape}" for key, shape in wanted.items() if found.get(key, shape) != shape
            ],
        }
        if listed := [f"{len(keys)} {fault} ({'; '.join(keys[:3])})" for fault, keys in faults.items() if keys]:
            raise UserError(
                f"The weights in {self.source} do not fit the model's config.json: {', '.join(listed)}. "
                "Check that model.source and checkpointer.source name the same, complete model."
            )

    def unused(self, model: Decoder) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that text does not need. They pass through to a saved model."""
        shapes = self.files.shapes if model.spec.recurrence else {}
        return {key: shape for key, shape in shapes.items() if key.startswith(_UNUSED)}

    def load(
        self,
        model: Decoder,
        device: torch.device,
        dtype: torch.dtype,
        seed: int = 0,
        *,
        place: Callable[[nn.Module], None] = lambda part: None,
        fingerprint: bool = True,
    ) -> None:
        """Fill what a model on the meta device reads, one tensor at a time. `seed` draws its adapters.

        `place` gets each layer once that is whole, and last the model. The `fingerprint` takes reading every tensor.
        Trained weights are fp32 whatever `dtype` is: 16 bits would round small updates away.
        """
        read, start_adapters = self._reader(model, seed), self._adapter_starter(model, seed)
        fingerprint = fingerprint and self.reads_files
        digest = xxhash.xxh3_128(f"{model.spec.rope and float(model.spec.rope.base)} {model.spec.norm_eps}".encode())
        for layer, keys in groupby(sorted(base_weights(model)), _layer_of):
            for key in keys:
                if not ((needed := model.reads(key, model.stage)) or fingerprint):
                    continue
                stored = read(key)
                if fingerprint:
                    digest.update(stored.view(torch.uint8).numpy().data)
                if needed:
                    _hold(model, key, stored, device, dtype)
            if layer and model.reads(layer, model.stage):
                start_adapters(layer)
                loaded: Any = model.get_submodule(layer)
                place(loaded)
                loaded.pack()
        model.tie_head()
        if model.reads(HEAD, model.stage):
            start_adapters("lm_head")
        place(model)
        if fingerprint:
            self.fingerprint = digest.hexdigest()
            if self.first_adapter and needs_nf4(self.first_adapter) and not model.quantised:
                warn(f"{self.first_adapter} belongs to NF4 weights. For those, set model.quantize_base=true.")

    def _reader(self, model: Decoder, seed: int) -> Fetch:
        self.check(model)
        files = self.files
        if model.spec.tied and HEAD in files.shapes and not files.read(HEAD).equal(files.read(EMBEDDING)):
            raise UserError(
                f"{self.source} ties its head to its embedding, yet stores a different {HEAD}. "
                "Set tie_word_embeddings to false in its config.json."
            )
        return files.read

    def _base_config(self, model: Decoder, name: str) -> dict[str, Any]:
        return model_settings(model_folder(self.source), name)

    def _adapter_starter(self, model: Decoder, seed: int) -> Callable[[str], None]:
        """Gives the adapters under a path their first values. All are drawn now, so that no layout changes them."""
        generator, layers, keys = torch.Generator().manual_seed(seed), adapters(model), file_keys(model)
        drawn = {path: layer.draw(generator) for path, layer in layers.items()}
        files = self.first_adapter and check_adapter(model, self.first_adapter)

        def start(prefix: str) -> None:
            for path in (each for each in layers if f"{each}.".startswith(f"{prefix}.")):
                layers[path].initialise(drawn.pop(path))
                for name, value in layers[path].named_parameters(path):
                    if files and name in keys:
                        value.data.copy_(files.read(keys[name]))

        return start

    def save_adapter(self, model: Decoder, folder: Path, fetch: Fetch | None = None) -> None:
        write_adapter(model, folder, self.base, fetch or model.get_parameter)

    def save_model(
        self,
        model: Decoder,
        folder: Path,
        stop_ids: Sequence[int],
        dtype: torch.dtype | None = None,
        fetch: Fetch | None = None,
    ) -> None:
        """Write the model with its adapters merged in. The live model is left as it is."""
        dtype = dtype or model.model.embed_tokens.weight.dtype
        unused = self.unused(model)
        shapes = {stored_name(key, model.spec): shape for key, shape in merged_shapes(model).items()} | unused

        def make(key: str) -> Tensor:
            if key in unused:
                return self.files.read(key)
            return dense_weight(model, own_name(key), _held_as(key, dtype), fetch=fetch)

        write_weights(folder, {key: math.prod(shape) * dtype.itemsize for key, shape in shapes.items()}, make)
        self.save_config(model, folder, stop_ids, dtype)

    def save_config(self, model: Decoder, folder: Path, stop_ids: Sequence[int], dtype: torch.dtype) -> None:
        name = str(dtype).removeprefix("torch.")
        config = self._base_config(model, "config.json")
        # Qwen3.5 is younger than the old layout.
        rope = {} if model.spec.family == OWN_FAMILY or model.spec.recurrence else _both_rope_layouts(config)
        changed = {"tie_word_embeddings": HEAD not in merged_shapes(model), "dtype": name, "torch_dtype": name}
        if model.spec.nested:
            config["text_config"] |= changed
            for each in _PROCESSORS:
                if (path := model_folder(self.source) / each).is_file():
                    shutil.copyfile(path, folder / each)
        write_json(folder / "config.json", config | rope | changed)
        generation = self._base_config(model, "generation_config.json")
        generation.pop("_from_model_config", None)  # with it, transformers may take config.json's stop ids instead
        write_json(folder / "generation_config.json", generation | {"eos_token_id": list(stop_ids)})


def base_weights(model: Decoder) -> dict[str, Tensor]:
    """The weights that a checkpoint holds: no adapters, and a tied head only as the embedding."""
    return {key: weight for key, weight in model.named_parameters() if ".lora_" not in key}


def base_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """Those of `base_weights` in a file, where none is quantised."""
    linear = {f"{path}.weight": each for path, each in model.named_modules() if isinstance(each, Linear)}
    return {
        key: (linear[key].out_features, linear[key].in_features) if key in linear else tuple(weight.shape)
        for key, weight in base_weights(model).items()
    }


def merged_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """An adapted head differs from the embedding, so a merged model holds it even if the base ties the two."""
    shapes = base_shapes(model)
    return shapes | ({HEAD: shapes[EMBEDDING]} if "lm_head" in adapters(model) else {})


def dense_weight(
    model: Decoder, key: str, dtype: torch.dtype, *, merged: bool = True, fetch: Fetch | None = None
) -> Tensor:
    """One weight on the CPU, dequantised. It may be the live tensor itself, so it must not be changed."""
    owner, _, name = key.rpartition(".")
    if isinstance(module := model.get_submodule(owner), Linear) and name == "weight":
        if fetch:
            module = copy.deepcopy(module)
            for each, _ in list(module.named_parameters()):
                setattr(module, each, nn.Parameter(fetch(f"{owner}.{each}"), requires_grad=False))
        return module.dense_weight(dtype, merged=merged)
    return (fetch or model.get_parameter)(key).detach().to("cpu", dtype)


def _layer_of(key: str) -> str | None:
    return ".".join(key.split(".")[:3]) if key.startswith("model.layers.") else None


def _held_as(key: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if key.endswith(_ALWAYS_FP32) else dtype


def _hold(model: Decoder, key: str, stored: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    owner, _, name = key.rpartition(".")
    module, trained = model.get_submodule(owner), model.get_parameter(key).requires_grad
    held = module.format if name == "weight" and isinstance(module, Linear) else DENSE
    dtype = torch.float32 if trained else _held_as(key, dtype)
    setattr(module, name, nn.Parameter(held.encode(stored.to(device), dtype), trained))


def _both_rope_layouts(config: dict[str, Any]) -> dict[str, Any]:
    """A reader that knows only the old layout would silently fall back on a base of 10,000."""
    rope = rope_parameters(config)
    scaling = None if rope["rope_type"] == "default" else {key: rope[key] for key in rope if key != "rope_theta"}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "rope_parameters": rope}
