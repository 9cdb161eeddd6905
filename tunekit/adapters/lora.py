"""LoRA: a frozen linear layer plus a trained low-rank update."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.modules.linear import Linear, input_gradient, product


@dataclass(frozen=True)
class AdapterSpec:
    rank: int
    alpha: float
    dropout: float = 0.0
    dora: bool = False
    rank_stabilised: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rank_stabilised else self.rank)


class LoRALinear(Linear):
    """`y = base(x) + scale * B A dropout(x)`. The weight and bias keep their names; A and B are fp32."""

    def __init__(self, base: Linear, spec: AdapterSpec) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias, self.quantised = base.weight, base.bias, base.quantised
        self.spec, self.enabled = spec, True
        self.lora_A = nn.Parameter(base.weight.new_empty(spec.rank, self.in_features, dtype=torch.float32))
        self.lora_B = nn.Parameter(base.weight.new_empty(self.out_features, spec.rank, dtype=torch.float32))

    def draw(self, generator: torch.Generator) -> Tensor:
        """A first A. It is drawn on the CPU, the same for every device."""
        bound = self.in_features**-0.5
        return torch.empty(self.lora_A.shape).uniform_(-bound, bound, generator=generator)

    def initialise(self, first: Tensor) -> None:
        """B starts at zero, so the model starts as its base."""
        self.lora_A = nn.Parameter(first.to(self.weight.device))
        self.lora_B = nn.Parameter(torch.zeros(self.lora_B.shape, device=self.weight.device))

    def forward(self, input: Tensor) -> Tensor:
        if not self.enabled:
            return super().forward(input)
        dropout = self.spec.dropout
        return self._adapted(input, F.dropout(input, dropout) if self.training and dropout else None)

    def _adapted(self, x: Tensor, dropped: Tensor | None) -> Tensor:
        return self._low_rank(x, dropped, self.bias)

    def _low_rank(self, x: Tensor, dropped: Tensor | None, bias: Tensor | None) -> Tensor:
        output: Tensor = _LoRA.apply(x, dropped, self.weight, bias, self.lora_A, self.lora_B, self.spec.scale)
        return output

    def _merge(self, rows: slice, block: Tensor) -> Tensor:
        return torch.addmm(block, self.lora_B[rows], self.lora_A, alpha=self.spec.scale)


class _LoRA(torch.autograd.Function):
    """Adds the update into the base output in place, and saves only the input and the rank-wide product."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        source = x if dropped is None else dropped
        narrow = a.to(x.dtype) @ source.T  # [rank, tokens]: such thin products are fastest with the rank first
        output = product(x, weight).addmm_(narrow.T, b.to(x.dtype).T, alpha=scale)
        ctx.save_for_backward(source, narrow, weight, a, b)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, narrow, weight, a, b = ctx.saved_tensors
        a = a.to(grad.dtype)
        grad_narrow = (b.to(grad.dtype).T @ grad.T).mul_(ctx.scale)
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = input_gradient(grad, weight, source.shape[1])
            if ctx.has_dropout:
                grad_dropped = grad_narrow.T @ a
            else:
                grad_x.addmm_(grad_narrow.T, a)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        grad_b = (narrow @ grad).float().mul_(ctx.scale).T
        return grad_x, grad_dropped, None, grad_bias, grad_narrow @ source, grad_b, None
