"""The norm at the end of a recurrent layer: each head's RMSNorm, times the SiLU of a gate."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.launch import count_of, launch, tile
from tunekit.ops.norm import SUMMED_TILES, inverse_rms, normalise, normalise_backward
from tunekit.ops.saving import remakeable

_TILE = 1024


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, backend: Backend) -> Tensor:
    """`x` is [T, heads, size]. The gate and the result are [T, heads x size]."""
    form = backend.kernels.gated_norm
    passes: Any = (_launch_forward, _launch_backward) if form == "triton" else (_forward, _backward)
    forward, backward = (partial(backend.maybe_compiled(each, form), eps=eps) for each in passes)
    return remakeable(_GatedNorm.apply(x, gate, weight, forward, backward), forward, x, gate, weight)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.gradients = backward
        output: Tensor = forward(x, gate, weight)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.gradients(grad, *ctx.saved_tensors, ctx.needs_input_grad[2]), None, None


def _forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normalised = normalise(x, inverse_rms(x, eps), weight, 0, torch.float32)
    return F.silu(gate.float()).mul_(normalised.flatten(1)).to(gate.dtype)


def _backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, trained: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    scale, gate = inverse_rms(x, eps), gate.float()
    grad_gate = torch.ops.aten.silu_backward(normalise(x, scale, weight, 0, torch.float32).flatten(1).mul_(grad), gate)
    grad_x, grad_weight = normalise_backward(F.silu(gate).mul_(grad).view(x.shape), x, scale, weight, trained, 0)
    return grad_x, grad_gate, grad_weight


def _launch_forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, gate, rows, constants = x.contiguous(), gate.contiguous(), x.shape[0] * x.shape[1], tile(len(weight), _TILE)
    output, programs = torch.empty_like(gate), count_of(rows, constants["ROWS"])
    launch("gated_norm.forward", programs, x, gate, weight, output, rows, eps, WIDTH=len(weight), **constants)
    return output


def _launch_backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, trained: bool, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, gate, rows = x.contiguous(), gate.contiguous(), x.shape[0] * x.shape[1]
    constants = {"WIDTH": len(weight), "TILES": SUMMED_TILES if trained else 1, **tile(len(weight), _TILE)}
    programs = count_of(rows, constants["TILES"] * constants["ROWS"])
    grad_x, grad_gate = torch.empty_like(x), torch.empty_like(gate)
    parts = x.new_empty(programs, len(weight), dtype=torch.float32) if trained else None
    outputs = grad_x, grad_gate, parts
    launch("gated_norm.backward", programs, grad.contiguous(), x, gate, weight, *outputs, rows, eps, **constants)
    return grad_x, grad_gate, None if parts is None else parts.sum(0)
