"""The ranks that split each layer between them, in tensor parallelism.

Each takes an equal part of the loss, so every gradient that it computes is a part of a sum over the group.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from tunekit.ops.rows import take_rows


@dataclass(frozen=True)
class TensorParallelGroup:
    group: Any = None
    rank: int = 0
    size: int = 1

    def sum(self, x: Tensor) -> Tensor:
        total: Tensor = x if self.size == 1 else _Sum.apply(x, self.group)
        return total

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`function(*inputs)`, of whose independent rows each rank computes some."""
        if self.size == 1:
            return function(*inputs)
        count = len(inputs[0])
        each = -(-count // self.size)
        own = (torch.arange(each, device=inputs[0].device) + self.rank * each) % count  # no rank is left without
        part = function(*(take_rows(whole, own) for whole in inputs))
        parts = [part if rank == self.rank else torch.zeros_like(part) for rank in range(self.size)]
        return self.sum(torch.cat(parts))[:count]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _reduced(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _reduced(grad, ctx.group), None


def _reduced(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total, group=group)
    return total
