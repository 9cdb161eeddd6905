"""Data parallelism: the rows of a step are dealt into shares, and the shares' gradients are summed.

Replicas sum once, after their last micro-batch. So they need not agree on how they cut their shares, and one that
holds the whole model can run its share again after it ran out of memory.
"""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn

from tunekit import world
from tunekit.batch import Example
from tunekit.errors import UserError
from tunekit.ops.backend import Backend
from tunekit.parallel.microbatches import lined_up

_BUCKET = 1 << 24  # values in one message; a larger gradient travels alone, uncopied


def backends() -> str:
    return "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and distributed.is_nccl_available() else "gloo"


def on_own_device(backend: Backend) -> Backend:
    device = backend.device
    if world.size() == 1 or device.type == "cpu":
        return backend
    if device.type != "cuda" or device.index is not None:
        raise UserError(f"Several processes cannot share device={device}. Set device=cuda or device=cpu.")
    return replace(backend, device=torch.device("cuda", world.local_rank()))


def connect(device: torch.device, group: Any = None) -> None:
    """NCCL takes its memory at its first message, which must not come when the device is fullest."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.all_reduce(torch.zeros(1, device=device), group=group)


def deal(examples: Sequence[Example], replicas: int, share_prefixes: bool) -> list[Sequence[Example]]:
    """A share for each replica, so that the fullest computes few tokens. A share may be empty."""
    if replicas == 1:
        return [examples]
    ordered, alone, shared = lined_up(examples, share_prefixes)
    # Runs of neighbours keep prefixes together. Where little is shared, placing the longest first is more even.
    added = alone - shared
    owners = ((np.cumsum(added) - added / 2) * replicas // added.sum()).clip(max=replicas - 1)
    in_runs: list[Sequence[Example]] = [
        [ordered[n] for n in np.flatnonzero(owners == each).tolist()] for each in range(replicas)
    ]

    by_length: list[list[Example]] = [[] for _ in range(replicas)]
    loads = [(0, replica) for replica in range(replicas)]
    for number in np.argsort(-alone, kind="stable"):
        load, replica = loads[0]
        by_length[replica].append(ordered[number])
        heapq.heapreplace(loads, (load + int(alone[number]), replica))
    return min(in_runs, list(by_length), key=lambda shares: max(_tokens(each, share_prefixes) for each in shares))


def sum_gradients(parameters: Iterable[nn.Parameter], group: Any) -> None:
    gradients = []
    for parameter in (each for each in parameters if each.requires_grad):
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
        gradients.append(parameter.grad.view(-1))
    for bucket in _buckets(gradients):
        distributed.all_reduce(flat := torch.cat(bucket) if len(bucket) > 1 else bucket[0], group=group)
        if len(bucket) > 1:
            torch._foreach_copy_(bucket, list(flat.split([len(each) for each in bucket])))


def _tokens(examples: Sequence[Example], share_prefixes: bool) -> int:
    _, alone, shared = lined_up(examples, share_prefixes)
    return int((alone - shared).sum())


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    start = size = 0
    for stop, tensor in enumerate(tensors):
        if size and size + len(tensor) > _BUCKET:
            yield tensors[start:stop]
            start, size = stop, 0
        size += len(tensor)
    yield tensors[start:]
