"""Frozen weights in torchao's 4-bit NormalFloat, as plain bytes that can be read a few rows at a time.

A row holds its codes, two to a byte, and then a bf16 scale for each block of 64.
"""

import logging
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 64
_BLOCK_BYTES = _BLOCK // 2 + 2
_SCALE_GROUP = 256  # torchao quantises the scales too, this many together
_NEGATIVE = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911)
_LEVELS = (*_NEGATIVE, 0.0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0)
BYTES_PER_WEIGHT = _BLOCK_BYTES / _BLOCK


def is_nf4(weight: Tensor) -> bool:
    return weight.dtype == torch.uint8


def quantise(weight: Tensor) -> Tensor:
    """Always from bf16, so that a model has the same weights whatever dtype it later runs in."""
    logging.getLogger("torchao").setLevel(logging.ERROR)  # its import complains of kernels that NF4 does not use
    from torchao.quantization import to_nf4

    rows = len(weight)
    blocks = F.pad(weight.bfloat16(), (0, -weight.shape[1] % _BLOCK)).view(-1, _BLOCK)
    count = len(blocks)
    # torchao needs whole groups. Repeated blocks fill the last one without widening its range, as zeros would.
    filler = blocks[torch.arange(-count % _SCALE_GROUP, device=weight.device) % count]
    packed = to_nf4(torch.cat([blocks, filler]), _BLOCK, _SCALE_GROUP)
    scales = packed.dequantize_scalers(packed.quantized_scalers, packed.quantization_factor, _SCALE_GROUP)[:count]
    scales = scales * blocks.any(1)  # the codes of an empty block come from 0 / 0
    codes = packed.quantized_data[: count * _BLOCK // 2]
    return torch.cat([codes.view(rows, -1), scales.view(rows, -1).view(torch.uint8)], dim=1)


def dequantise(rows: Tensor, width: int) -> Tensor:
    """In bf16, equal to torchao's result bit for bit. Looking up whole bytes is ten times as fast."""
    blocks = rows.shape[1] // _BLOCK_BYTES
    codes, scales = rows.split([blocks * _BLOCK // 2, 2 * blocks], dim=1)
    levels = _pairs(rows.device).index_select(0, codes.int().flatten()).view(torch.bfloat16)
    scaled = levels.view(len(rows), blocks, _BLOCK).mul_(scales.contiguous().view(torch.bfloat16)[..., None])
    return scaled.flatten(1)[:, :width]


@cache
def _pairs(device: torch.device) -> Tensor:
    """For each byte, its two levels as one 32-bit word."""
    with torch.inference_mode(False):
        levels = torch.tensor(_LEVELS, dtype=torch.bfloat16)
        return torch.cartesian_prod(levels, levels).view(torch.int32)[:, 0].to(device)
