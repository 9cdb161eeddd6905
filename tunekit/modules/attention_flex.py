"""Attention for a whole prefix tree in one fused call, through FlexAttention."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tunekit.batch import send
from tunekit.modules.scoring import Scoring

BLOCK = 128


class FlexAttention:
    def __init__(self, subtree_end: Tensor, device: torch.device) -> None:
        self._mask = block_mask(subtree_end, device)
        self._kernel = _compiled(dynamic=device.type != "cpu")

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring | None = None) -> Tensor:
        """It has no dropout."""
        kernel: Any = flex_attention if torch.compiler.is_compiling() else self._kernel
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        output = kernel(q, k, v, score_mod=_alibi(scoring), block_mask=self._mask, enable_gqa=True)
        flat: Tensor = output[0].transpose(0, 1).flatten(1)
        return flat


def _alibi(scoring: Scoring | None) -> Callable[..., Tensor] | None:
    if scoring is None or (slopes := scoring.slopes) is None:
        return None
    positions = scoring.positions
    return lambda score, batch, head, query, key: score + slopes[head] * (positions[key] - positions[query])


def block_mask(subtree_end: Tensor, device: torch.device) -> BlockMask:
    """Built from each key block's least and greatest subtree end; `create_block_mask` would need T x T memory."""
    ends = subtree_end.view(-1, BLOCK)
    key_start = torch.arange(len(ends)) * BLOCK
    query_start = key_start[:, None]
    touched = (key_start <= query_start) & (query_start < ends.amax(1))
    full = (key_start < query_start) & (query_start + BLOCK <= ends.amin(1))
    on_device = send(subtree_end, device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < on_device[key])

    def listed(chosen: Tensor) -> list[Tensor]:
        counts, indices = chosen.sum(1), chosen.int().argsort(dim=1, descending=True, stable=True)
        return [send(each[None, None].int(), device) for each in (counts, indices)]

    (counts, indices), (full_counts, full_indices) = listed(touched & ~full), listed(full)
    return BlockMask.from_kv_blocks(counts, indices, full_counts, full_indices, BLOCK_SIZE=BLOCK, mask_mod=sees)


@cache
def _compiled(dynamic: bool) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)  # shapes, times grad modes
    # Uncompiled, flex builds the whole score matrix; `fullgraph` makes falling back to that an error.
    return torch.compile(flex_attention, fullgraph=True, dynamic=None if dynamic else False)
