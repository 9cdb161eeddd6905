"""DoRA: LoRA gives each row of the weight its direction, and a trained magnitude gives its length."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.adapters.lora import AdapterSpec, LoRALinear
from tunekit.modules.linear import Linear
from tunekit.modules.tensor_group import TensorParallelGroup
from tunekit.ops.backend import Backend
from tunekit.ops.product import blocks, product


class DoRALinear(LoRALinear):
    """`y = gain * (W + scale * B A) x + bias`, with `gain = magnitude / row norm`. The norm gets no gradient."""

    def __init__(self, base: Linear, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        self.lora_magnitude_vector = nn.Parameter(self.lora_B.new_empty(self.out_features))
        self.tensor_group = TensorParallelGroup()  # whose ranks each hold some of the columns

    @property
    def runs_alone(self) -> bool:
        return self.adapted and bool(self._dropout)  # the base then reads the dropped input too

    def initialise(self, first: Tensor) -> None:
        super().initialise(first)
        self.lora_magnitude_vector = nn.Parameter(self.row_norms())

    @torch.no_grad()
    def row_norms(self, backend: Backend | None = None) -> Tensor:
        pieces = blocks(self.formatted, torch.float32, self.lora_A.shape[1], backend)
        norms = torch.cat([_norms(LoRALinear._merge(self, rows, block)) for rows, block in pieces])
        return self.tensor_group.sum(norms.square()).sqrt() if self.tensor_group.size > 1 else norms

    def multiply(self, x: Tensor, layers: Sequence[Linear], backend: Backend) -> Tensor:
        if not self.adapted:
            return super().multiply(x, layers, backend)
        dropped = F.dropout(x, self._dropout) if self._dropout else x
        magnitudes, norms = map(torch.cat, zip(*(_lengths(layer, backend) for layer in layers), strict=True))
        output: Tensor = _Gain.apply(self._with_updates(dropped, layers, backend, dropout=0), magnitudes, norms)
        # What dropout takes from the adapter still passes through the base, unscaled.
        return output + product(x - dropped, [self.formatted], backend) if self._dropout else output

    def _merge(self, rows: slice, block: Tensor) -> Tensor:
        direction = super()._merge(rows, block)
        return direction * (self.lora_magnitude_vector[rows] / _norms(direction))[:, None]


def _lengths(layer: Linear, backend: Backend) -> tuple[Tensor, Tensor]:
    """The magnitude and the norm of each row. A layer without an adapter has a gain of one."""
    if isinstance(layer, DoRALinear):
        return layer.lora_magnitude_vector, layer._once("norms", partial(layer.row_norms, backend))
    ones = layer.weight.new_ones(len(layer.weight), dtype=torch.float32)
    return ones, ones


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.clamp_min(1e-12)  # the padding rows of a head may be all zero


class _Gain(torch.autograd.Function):
    """The gain stays in fp32 throughout: it lies so near 1 that 16 bits would round its training away."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, magnitudes: Tensor, norms: Tensor) -> Tensor:
        gain = magnitudes / norms
        ctx.save_for_backward(x, gain, norms)
        return torch.mul(x, gain, out=torch.empty_like(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, norms = ctx.saved_tensors
        return torch.mul(grad, gain, out=torch.empty_like(x)), (grad.float() * x).sum(0) / norms, None
