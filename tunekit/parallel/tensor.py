"""Tensor parallelism: each rank of a group keeps some of a layer's heads and some of its MLP, as plain tensors.

Projections into those are cut by rows, and projections out of them by columns, whose outputs the layer sums.
"""

from torch import nn

from tunekit.adapters.dora import DoRALinear
from tunekit.modules.tensor_group import TensorParallelGroup

_INTO = {"weight": 0, "bias": 0, "lora_B": 0, "lora_magnitude_vector": 0}
_OUT_OF = {"weight": 1, "lora_A": 1}
_CUTS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), _INTO) | {
    "o_proj": _OUT_OF,
    "down_proj": _OUT_OF,
}


def cut_axis(name: str) -> int | None:
    """None for a parameter that every rank holds whole."""
    owner, own_name = name.split(".")[-2:]
    return _CUTS.get(owner, {}).get(own_name)


def keep_own_part(layer: nn.Module, tensor_group: TensorParallelGroup) -> None:
    for path, module in layer.named_modules():
        cuts = _CUTS.get(path.rpartition(".")[2], {})
        for name, whole in list(module.named_parameters(recurse=False)):
            if name in cuts:
                part = whole.detach().chunk(tensor_group.size, cuts[name])[tensor_group.rank].clone().contiguous()
                setattr(module, name, nn.Parameter(part, whole.requires_grad))
        if cuts is _OUT_OF and tensor_group.rank:
            module.register_parameter("bias", None)  # the sum must hold it once
        if cuts is _OUT_OF and isinstance(module, DoRALinear):
            module.tensor_group = tensor_group
