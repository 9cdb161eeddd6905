"""Rotary position embeddings in Hugging Face's layout, which pairs each half of a head with the other."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def apply(self, frequencies: Tensor) -> Tensor:
        """Slow the long waves by `factor`, keep the short ones, and blend those between."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: Llama3Scaling | None = None
    share: float = 1  # of each head, from its start, that is rotated

    def frequencies(self, head_size: int, device: torch.device | None = None) -> Tensor:
        size = int(head_size * self.share)
        plain = 1.0 / self.base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)
        return self.scaling.apply(plain) if self.scaling else plain

    def angles(self, positions: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [T, 1, frequencies]. They are fp32, since bf16 cannot tell far positions apart."""
        angles = positions[:, None, None].float() * self.frequencies(head_size, positions.device)
        return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [T, heads, head_size] by each token's angles."""
    rotated: Tensor = _Rotate.apply(x, cos, sin)
    return rotated


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = cos.shape[-1]
    first, second, *rest = x.chunk(2, -1) if 2 * half == x.shape[-1] else x.tensor_split([half, 2 * half], -1)
    halves = (first * cos).addcmul_(second, sin, value=-direction), (second * cos).addcmul_(first, sin, value=direction)
    return torch.cat([*halves, *rest], dim=-1).to(x.dtype)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None
