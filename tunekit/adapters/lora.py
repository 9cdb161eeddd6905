"""LoRA: a frozen linear layer plus a trained low-rank update."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.modules.linear import Linear, input_gradient, product


class LoRALinear(Linear):
    """`y = base(x) + alpha / rank * B A dropout(x)`. The weight and bias keep their names; A and B are fp32."""

    def __init__(self, base: Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.rank, self.alpha, self.dropout = rank, alpha, dropout
        self.scale = alpha / rank
        self.lora_A = nn.Parameter(base.weight.new_empty(rank, self.in_features, dtype=torch.float32))
        self.lora_B = nn.Parameter(base.weight.new_empty(self.out_features, rank, dtype=torch.float32))

    def initialise(self, generator: torch.Generator) -> None:
        """B starts at zero, so the model starts as its base. A is drawn on the CPU, the same for every device."""
        bound = self.in_features**-0.5
        first = torch.empty(self.rank, self.in_features).uniform_(-bound, bound, generator=generator)
        self.lora_A = nn.Parameter(first.to(self.weight.device))
        self.lora_B = nn.Parameter(torch.zeros(self.out_features, self.rank, device=self.weight.device))

    def forward(self, input: Tensor) -> Tensor:
        dropped = F.dropout(input, self.dropout) if self.training and self.dropout else None
        output: Tensor = _LoRA.apply(input, dropped, self.weight, self.bias, self.lora_A, self.lora_B, self.scale)
        return output

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        """A new weight that holds the update, rounded once to the frozen weight's dtype."""
        merged = torch.empty_like(self.weight, device="cpu")
        for rows, weight, second in zip(*(x.split(4096) for x in (merged, self.weight, self.lora_B)), strict=True):
            rows.copy_(torch.addmm(weight.float(), second, self.lora_A, alpha=self.scale))
        return merged


def add_lora(model: nn.Module, targets: Collection[str], rank: int, alpha: float, dropout: float) -> None:
    """Freeze the model, and adapt each linear layer whose own name is in `targets`."""
    model.requires_grad_(False)
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear) and path.rpartition(".")[2] in targets:
            model.set_submodule(path, LoRALinear(module, rank, alpha, dropout))


def adapters(model: nn.Module) -> dict[str, LoRALinear]:
    return {path: module for path, module in model.named_modules() if isinstance(module, LoRALinear)}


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
            grad_x = input_gradient(grad, weight)
            if ctx.has_dropout:
                grad_dropped = grad_narrow.T @ a
            else:
                grad_x.addmm_(grad_narrow.T, a)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[3] else None
        grad_b = (narrow @ grad).float().mul_(ctx.scale).T
        return grad_x, grad_dropped, None, grad_bias, grad_narrow @ source, grad_b, None
