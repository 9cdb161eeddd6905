"""Causal attention over a prefix tree: query q sees key k when `k <= q < subtree_end[k]`."""

from collections.abc import Callable

from torch import Tensor

from tunekit.modules.attention_blocks import BlockAttention
from tunekit.modules.backend import Backend
from tunekit.modules.scoring import Scoring

# Takes q [T, heads, size] and k, v [T, kv_heads, size]. Returns [T, heads * size].
Attend = Callable[[Tensor, Tensor, Tensor, Scoring | None], Tensor]


def tree_attention(subtree_end: Tensor, backend: Backend) -> Attend:
    """Attention for one batch. `subtree_end` is on the CPU, so nothing here waits for the device."""
    if backend.flex:
        from tunekit.modules.attention_flex import FlexAttention

        return FlexAttention(subtree_end, backend.device)
    return BlockAttention(subtree_end, backend)
