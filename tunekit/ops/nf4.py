"""Frozen weights in torchao's 4-bit NormalFloat, as plain bytes that can be read a few rows at a time.

A row holds its codes, two to a byte, and then a bf16 scale for each block of 64.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.launch import count_of, launch
from tunekit.terminal import quietly

_BLOCK = 64
_BLOCK_BYTES = _BLOCK // 2 + 2
_SCALE_GROUP = 256  # torchao quantises the scales too, this many together
_NEGATIVE = (-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911)
_LEVELS = (*_NEGATIVE, 0.0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0)
_PROGRAM_BLOCKS = 32


def row_bytes(width: int) -> int:
    return count_of(width, _BLOCK) * _BLOCK_BYTES


def quantise(weight: Tensor) -> Tensor:
    """Always from bf16, so that a model has the same weights whatever dtype it later runs in."""
    rows = len(weight)
    blocks = F.pad(weight.bfloat16(), (0, -weight.shape[1] % _BLOCK)).view(-1, _BLOCK)
    peaks = blocks.abs().amax(1)
    bits = (blocks / peaks[:, None]).view(torch.uint16).int().flatten()
    codes = _codes(weight.device).index_select(0, bits)
    pairs = codes[::2] << 4 | codes[1::2]
    return torch.cat([pairs.view(rows, -1), _scales(peaks).view(rows, -1).view(torch.uint8)], dim=1)


def _scales(peaks: Tensor) -> Tensor:
    """Each block's peak, as torchao's second quantisation leaves it. The peak, twice, stands in for its block."""
    count = len(peaks)
    # torchao needs whole groups. Repeated blocks fill the last one without widening its range, as zeros would.
    filled = peaks[torch.arange(count + -count % _SCALE_GROUP, device=peaks.device) % count]
    packed = _torchao().to_nf4(filled.repeat_interleave(2), 2, _SCALE_GROUP)
    scales: Tensor = packed.dequantize_scalers(packed.quantized_scalers, packed.quantization_factor, _SCALE_GROUP)
    return scales[:count] * (peaks > 0)  # the codes of an empty block come from 0 / 0


@cache
def _codes(device: torch.device) -> Tensor:
    """torchao's code for every bf16 value. Its search of the levels for each weight takes a CPU minutes."""
    values = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    codes: Tensor = _torchao().NF4Tensor.quantize_tensor_nearest(values, torch.tensor(_LEVELS, dtype=torch.bfloat16))
    return codes.to(device, torch.uint8)


def _torchao() -> Any:
    with quietly():  # its import complains of kernels that NF4 does not use
        import torchao.quantization

    return torchao.quantization


def decode(rows: Tensor, output: Tensor, backend: Backend | None) -> Tensor:
    """Fill the contiguous `output` with the weights, which are bf16 values whatever its dtype is."""
    width = output.shape[1]
    if backend is None or backend.kernels.nf4 == "reference":
        return output.copy_(dequantise(rows, width))
    blocks = len(rows) * count_of(width, _BLOCK)
    arguments = rows.contiguous(), _levels(rows.device), output, blocks
    launch("nf4.decode", count_of(blocks, _PROGRAM_BLOCKS), *arguments, WIDTH=width, BLOCKS=_PROGRAM_BLOCKS)
    return output


def dequantise(rows: Tensor, width: int) -> Tensor:
    """In bf16, equal to torchao's result bit for bit. Looking up whole bytes is ten times as fast."""
    blocks = rows.shape[1] // _BLOCK_BYTES
    codes, scales = rows.split([blocks * _BLOCK // 2, 2 * blocks], dim=1)
    levels = _pairs(rows.device).index_select(0, codes.int().flatten()).view(torch.bfloat16)
    scaled = levels.view(len(rows), blocks, _BLOCK).mul_(scales.contiguous().view(torch.bfloat16)[..., None])
    return scaled.flatten(1)[:, :width]


@cache
def _levels(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_LEVELS, dtype=torch.bfloat16).to(device, torch.float32)


@cache
def _pairs(device: torch.device) -> Tensor:
    """For each byte, its two levels as one 32-bit word."""
    with torch.inference_mode(False):
        levels = torch.tensor(_LEVELS, dtype=torch.bfloat16)
        return torch.cartesian_prod(levels, levels).view(torch.int32)[:, 0].to(device)
