"""Fills a decoder from a Hugging Face model, and writes the result for PEFT and for transformers."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from tunekit.adapters.lora import adapters
from tunekit.checkpoint.peft import check_adapter, write_adapter
from tunekit.checkpoint.weights import WeightFiles, write_weights
from tunekit.disk import user_path
from tunekit.errors import UserError
from tunekit.hub import model_folder
from tunekit.models.decoder import Decoder
from tunekit.models.spec import rope_parameters
from tunekit.text import read_json, write_json

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class HFCheckpointer:
    """`source` is a hub id or a folder. `checkpoint_files` names its weight files, where no index does.

    `adapter_checkpoint` is an adapter, a checkpoint or a finished run, whose adapter the new run starts from.
    `output_dir` puts `adapter/` and `model/` somewhere other than the run's folder.
    """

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

    def check(self, model: Decoder) -> None:
        """Compare the files' headers with the model."""
        if self.first_adapter:
            check_adapter(model, self.first_adapter)
        wanted = {key: tuple(weight.shape) for key, weight in base_weights(model).items()}
        # Some Llama 2 files store RoPE's frequencies, and some tied models a copy of the embedding.
        found = {key: shape for key, shape in self.files.shapes.items() if not key.endswith("rotary_emb.inv_freq")}
        if model.spec.tied:
            found.pop(HEAD, None)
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

    def load(self, model: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        """Fill a model on the meta device, one tensor at a time."""
        self.check(model)
        if (
            model.spec.tied
            and HEAD in self.files.shapes
            and not self.files.read(HEAD).equal(self.files.read(EMBEDDING))
        ):
            raise UserError(
                f"{self.source} ties its head to its embedding, yet stores a different {HEAD}. "
                "Set tie_word_embeddings to false in its config.json."
            )
        digest = xxhash.xxh3_128(f"{float(model.spec.rope.base)} {model.spec.norm_eps}".encode())
        for key, weight in sorted(base_weights(model).items()):
            owner, _, name = key.rpartition(".")
            stored = self.files.read(key)
            digest.update(stored.view(torch.uint8).numpy().data)
            setattr(model.get_submodule(owner), name, nn.Parameter(stored.to(device, dtype), weight.requires_grad))
        model.tie_head()
        self.fingerprint = digest.hexdigest()

    def save_adapter(self, model: Decoder, folder: Path) -> None:
        local = user_path(self.source)
        write_adapter(model, folder, base=str(local.resolve() if local.is_dir() else self.source))

    def save_model(self, model: Decoder, folder: Path, stop_ids: Sequence[int]) -> None:
        """Write the model with its adapters merged in. The live model is left as it is."""
        layers = {f"{path}.weight": layer for path, layer in adapters(model).items()}
        weights = base_weights(model)
        if HEAD in layers:  # an adapted head differs from the embedding, so it is saved untied
            weights[HEAD] = model.lm_head.weight
        sizes = {key: weight.nbytes for key, weight in weights.items()}
        write_weights(folder, sizes, lambda key: layers[key].merged_weight() if key in layers else weights[key])

        base = model_folder(self.source)
        dtype = str(weights[EMBEDDING].dtype).removeprefix("torch.")
        config = read_json(base / "config.json")
        changed = {"tie_word_embeddings": HEAD not in weights, "dtype": dtype, "torch_dtype": dtype}
        write_json(folder / "config.json", config | _both_rope_layouts(config) | changed)
        generation = read_json(path) if (path := base / "generation_config.json").is_file() else {}
        generation.pop("_from_model_config", None)  # with it, transformers may take config.json's stop ids instead
        write_json(folder / "generation_config.json", generation | {"eos_token_id": list(stop_ids)})


def base_weights(model: Decoder) -> dict[str, Tensor]:
    """The weights that a checkpoint holds: no adapters, and a tied head only as the embedding."""
    return {key: weight for key, weight in model.named_parameters() if ".lora_" not in key}


def _both_rope_layouts(config: dict[str, Any]) -> dict[str, Any]:
    """A reader that knows only the old layout would silently fall back on a base of 10,000."""
    rope = rope_parameters(config)
    scaling = None if rope["rope_type"] == "default" else {key: rope[key] for key in rope if key != "rope_theta"}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "rope_parameters": rope}
