"""The angles of rotary position embeddings."""

import math
from dataclasses import dataclass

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
