"""The short causal convolution before Qwen3.5's recurrence, and its SiLU.

`x` is [n, window - 1 + tokens, channels], and starts with the rows that come before the first token. `taps` are
[window, channels], in fp32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.launch import count_of, launch

# Takes the output's gradient and whether the taps are trained. Returns the gradients of x and of the taps.
Backward = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]
_TILE = {"ROWS": 16, "BLOCK": 128}


def convolve(x: Tensor, taps: Tensor, backend: Backend) -> Tensor:
    """[n, tokens, channels], in the dtype of x."""
    output: Tensor = _Convolve.apply(x, taps, backend)
    return output


def convolve_by_hand(x: Tensor, taps: Tensor, dtype: torch.dtype, backend: Backend) -> tuple[Tensor, Backward]:
    """The output and its backward pass, for a caller that has a backward pass of its own."""
    if backend.kernels.convolution == "triton":
        x, taps = x.contiguous(), taps.contiguous()
        output = x.new_empty(len(x), x.shape[1] - len(taps) + 1, x.shape[2], dtype=dtype)
        launch("convolution.forward", _programs(output), x, taps, output, output.shape[1], **_constants(taps))
        return output, partial(_launch_backward, x, taps)
    wide, tokens = x.float(), x.shape[1] - len(taps) + 1
    total = wide[:, :tokens] * taps[0]
    for lag in range(1, len(taps)):
        total.addcmul_(wide[:, lag : lag + tokens], taps[lag])
    return F.silu(total).to(dtype), partial(_backward, wide, taps, total)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, backend: Backend) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.backend = backend
        return convolve_by_hand(x, taps, x.dtype, backend)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, taps = ctx.saved_tensors
        if ctx.backend.kernels.convolution == "triton":
            return *_launch_backward(x.contiguous(), taps.contiguous(), grad, ctx.needs_input_grad[1]), None
        return *convolve_by_hand(x, taps, x.dtype, ctx.backend)[1](grad, ctx.needs_input_grad[1]), None


def _backward(x: Tensor, taps: Tensor, total: Tensor, grad: Tensor, trained: bool) -> tuple[Tensor, Tensor | None]:
    grad, tokens = torch.ops.aten.silu_backward(grad.float(), total), total.shape[1]
    grad_x, lags = torch.zeros_like(x), range(len(taps))
    for lag in lags:
        grad_x[:, lag : lag + tokens].addcmul_(grad, taps[lag])
    if not trained:
        return grad_x, None
    return grad_x, torch.stack([(grad * x[:, lag : lag + tokens]).sum((0, 1)) for lag in lags])


def _launch_backward(x: Tensor, taps: Tensor, grad: Tensor, trained: bool) -> tuple[Tensor, Tensor | None]:
    """The first kernel takes the gradient back through the SiLU, and the second through the taps."""
    grad, tokens, programs = grad.contiguous(), grad.shape[1], _programs(grad)
    grad_total, grad_x = torch.empty_like(grad), torch.empty_like(x)
    parts = taps.new_empty(programs[0], *taps.shape) if trained else None
    launch("convolution.back_through_silu", programs, grad, x, taps, grad_total, parts, tokens, **_constants(taps))
    launch("convolution.back_through_taps", _programs(x), grad_x, grad_total, taps, tokens, **_constants(taps))
    return grad_x, None if parts is None else parts.sum(0)


def _programs(output: Tensor) -> tuple[int, int]:
    n, rows, channels = output.shape
    return n * count_of(rows, _TILE["ROWS"]), count_of(channels, _TILE["BLOCK"])


def _constants(taps: Tensor) -> dict[str, int]:
    return {"WINDOW": len(taps), "CHANNELS": taps.shape[1], **_TILE}
