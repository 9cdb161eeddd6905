"""The model components that configs name."""

from pathlib import Path
from typing import Annotated, Literal

import torch
from annotated_types import Ge, Gt, Lt

from tunekit.adapters.lora import AdapterSpec
from tunekit.adapters.swap import add_adapters
from tunekit.errors import UserError, suggest
from tunekit.hub import model_folder
from tunekit.models.decoder import Decoder
from tunekit.models.spec import read_spec
from tunekit.modules.linear import Linear

AttentionModule = Literal["q_proj", "k_proj", "v_proj", "output_proj", "o_proj"]
_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj", "o_proj": "o_proj"}


def full_decoder(source: str | Path) -> Decoder:
    """The model that `source`'s config.json describes, with every weight trained."""
    return empty_decoder(source)


def lora_decoder(
    source: str | Path,
    *,
    lora_attn_modules: tuple[AttentionModule, ...] | list[AttentionModule] = ("q_proj", "v_proj"),
    apply_lora_to_mlp: bool = False,
    apply_lora_to_output: bool = False,
    lora_rank: Annotated[int, Gt(0)] = 8,
    lora_alpha: Annotated[float, Gt(0)] = 16,
    lora_dropout: Annotated[float, Ge(0), Lt(1)] = 0.0,
    use_dora: bool = False,
    use_rslora: bool = False,
    quantize_base: bool = False,
) -> Decoder:
    """The model that `source`'s config.json describes, with LoRA. It is on the meta device until it is loaded.

    `output_proj` (or `o_proj`) is attention's output; `apply_lora_to_output` adapts the head. `use_rslora` divides
    alpha by the rank's square root. `quantize_base` holds the layers' frozen weights as NF4, which is QLoRA.
    """
    for name in lora_attn_modules:
        if name not in _ATTENTION:
            raise UserError(f"lora_attn_modules: no layer is named '{name}'. {suggest(name, _ATTENTION)}")
    targets = {_ATTENTION[name] for name in lora_attn_modules}
    if apply_lora_to_mlp:
        targets |= {"gate_proj", "up_proj", "down_proj"}
    if apply_lora_to_output:
        targets.add("lm_head")
    if not targets:
        raise UserError("Nothing would be trained. Set model.lora_attn_modules, or model.apply_lora_to_mlp=true.")
    model = empty_decoder(source, quantised=quantize_base)
    add_adapters(model, targets, AdapterSpec(lora_rank, lora_alpha, lora_dropout, use_dora, use_rslora))
    return model


def empty_decoder(source: str | Path, *, quantised: bool = False) -> Decoder:
    with torch.device("meta"):
        model = Decoder(read_spec(model_folder(source)))
    for module in model.model.layers.modules():
        if isinstance(module, Linear):
            module.quantised = quantised
    return model
