"""What a model may add to plain attention: ALiBi's penalty for distance, and dropout."""

from typing import NamedTuple

import torch
from torch import Tensor


class AttentionBias(NamedTuple):
    """ALiBi's slopes and the rate of dropout. Fused kernels take neither, so the two travel together."""

    positions: Tensor  # [T]
    slopes: Tensor | None  # [heads]: a score falls by this for each position from the key to the query
    dropout: float


def alibi_slopes(heads: int, bias_max: float, device: torch.device) -> Tensor:
    return torch.exp2(torch.arange(1, heads + 1, device=device) * (-bias_max / heads))
