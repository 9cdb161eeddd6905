"""DoRA: LoRA gives each row of the weight its direction, and a trained magnitude gives its length."""

from typing import Any

import torch
from torch import Tensor, nn

from tunekit.adapters.lora import AdapterSpec, LoRALinear
from tunekit.modules.linear import Linear, Product, blocks
from tunekit.modules.peers import Peers


class DoRALinear(LoRALinear):
    """`y = gain * (W + scale * B A) x + bias`, with `gain = magnitude / row norm`. The norm gets no gradient."""

    def __init__(self, base: Linear, spec: AdapterSpec) -> None:
        super().__init__(base, spec)
        self.lora_magnitude_vector = nn.Parameter(self.lora_B.new_empty(self.out_features))
        self.known_norms: Tensor | None = None  # set while the adapter is sure not to change
        self.row_holders = Peers()  # that each have some of the columns

    def initialise(self, first: Tensor) -> None:
        super().initialise(first)
        self.lora_magnitude_vector = nn.Parameter(self.row_norms())

    @torch.no_grad()
    def row_norms(self) -> Tensor:
        pieces = blocks(self.weight, torch.float32, self.in_features)
        norms = torch.cat([_norms(LoRALinear._merge(self, rows, block)) for rows, block in pieces])
        return self.row_holders.sum(norms.square()).sqrt() if self.row_holders.size > 1 else norms

    def _adapted(self, x: Tensor, dropped: Tensor | None) -> Tensor:
        norms = self.row_norms() if self.known_norms is None else self.known_norms
        unscaled = self._low_rank(x if dropped is None else dropped, None, None)
        output: Tensor = _Gain.apply(unscaled, self.lora_magnitude_vector, norms, self.bias)
        if dropped is not None:  # what dropout takes from the adapter still passes through the base, unscaled
            output = output + Product.apply(x - dropped, self.weight)
        return output

    def _merge(self, rows: slice, block: Tensor) -> Tensor:
        direction = super()._merge(rows, block)
        return direction * (self.lora_magnitude_vector[rows] / _norms(direction))[:, None]


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.clamp_min(1e-12)  # the padding rows of a head may be all zero


class _Gain(torch.autograd.Function):
    """The gain stays in fp32 throughout: it lies so near 1 that 16 bits would round its training away."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, magnitude: Tensor, norms: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, magnitude, norms)
        scaled = x * (magnitude / norms)
        return (scaled if bias is None else scaled.add_(bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None]:
        x, magnitude, norms = ctx.saved_tensors
        grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        return (grad * (magnitude / norms)).to(x.dtype), (grad.float() * x).sum(0) / norms, None, grad_bias
