"""Picks rows of a tensor."""

import torch.nn.functional as F
from torch import Tensor


def take_rows(x: Tensor, index: Tensor | None) -> Tensor:
    """`x[index]`, or x itself without an index. Where rows repeat, their gradients add up in a fixed order."""
    if index is None:
        return x
    if x.is_cpu:
        return x.index_select(0, index)
    # On a GPU, the backward pass of index_select adds in whatever order its threads arrive.
    return F.embedding(index, x.reshape(len(x), x.shape[1:].numel())).view(len(index), *x.shape[1:])
