"""Estimates a run's peak memory from the model's shape, and measures it."""

import ctypes
import math
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend, absence
from tunekit.modules.linear import Linear
from tunekit.modules.nf4 import BYTES_PER_WEIGHT
from tunekit.modules.recurrence import CHUNK
from tunekit.parallel.layouts import Layout, stages
from tunekit.parallel.tensor import cut_axis
from tunekit.plan import Recompute

ADAM_STATE = 8  # bytes for each trained value
_RUNTIME = {"cpu": 100e6, "cuda": 1e9, "mps": 500e6}  # kernels, workspaces and the allocator's slack
ROUND_PER_STAGE = 8  # micro-batches that a pipeline runs at a time, with a buffer for each


class Held(NamedTuple):
    device: float
    host: float = 0  # what is offloaded


def fixed_memory(models: Sequence[Decoder], backend: Backend, layout: Layout, state_bytes: float) -> Held:
    """The fullest process's peak bytes, less its activations. On a CPU that includes what the process holds now."""
    device, host = map(sum, zip(*(_model_memory(each, backend, layout, state_bytes) for each in models), strict=True))
    if backend.device.type == "cpu":
        device, host = device + host + psutil.Process().memory_info().rss, 0
    return Held(device + _RUNTIME[backend.device.type], host)


def _model_memory(model: Decoder, backend: Backend, layout: Layout, state_bytes: float) -> Held:
    layers = model.model.layers
    gathered_bytes = 2 if gathers_narrow(layers["0"], backend) else 4
    units = {f"model.layers.{index}": _size(layers[index], backend, layout.tensor, gathered_bytes) for index in layers}
    units |= {} if model.spec.tied else {"model.embed_tokens": _size(model.model.embed_tokens, backend)}
    options = []
    for stage in stages(model.spec, layout.pipeline):
        has_head = model.reads("lm_head", stage) or (model.spec.tied and 0 in stage)
        own = _size(model.lm_head, backend) if has_head else _Size(0, 0, 0)
        held = _weight_memory(own, [units[name] for name in units if model.reads(name, stage)], layout, state_bytes)
        # A trained head's gradient is summed over its chunks, beside the one that the step has gathered.
        head = model.lm_head.weight
        summed = head.requires_grad and model.reads("lm_head", stage) and not layout.sharded  # or counted as a unit's
        options.append((held.device + 8 * head.numel() * summed, held.host))
    return Held(*map(max, zip(*options, strict=True)))


def gathers_narrow(layer: nn.Module, backend: Backend) -> bool:
    """A fully trained layer's shards travel in bf16 where products would round them to that anyway.

    A recurrent layer's do not, since it uses its rates of decay in fp32.
    """
    is_plain = getattr(layer, "linear_attn", None) is None
    return is_plain and backend.compute == torch.bfloat16 and all(each.requires_grad for each in layer.parameters())


class _Size(NamedTuple):
    frozen_bytes: float
    trained: float  # values
    gathered_bytes: float


def _size(unit: nn.Module, backend: Backend, peers: int = 1, gathered_bytes: int = 4) -> _Size:
    quantised = {each.weight for each in unit.modules() if isinstance(each, Linear) and each.quantised}
    frozen = trained = 0.0
    for name, each in unit.named_parameters():
        count = each.numel() / (peers if peers > 1 and cut_axis(name) is not None else 1)
        if each.requires_grad:
            trained += count
        else:
            frozen += count * (BYTES_PER_WEIGHT if each in quantised else backend.weights.itemsize)
    return _Size(frozen, trained, frozen + gathered_bytes * trained)


def _weight_memory(head: _Size, others: list[_Size], layout: Layout, state_bytes: float) -> Held:
    """Weights, gradients and optimizer state, of the units that are sharded and gathered together."""
    frozen, trained, whole = map(math.fsum, zip(head, *others, strict=True))
    if not layout.sharded:
        return Held(frozen + trained * (8 + state_bytes))
    shards = (trained * (8 + state_bytes) + frozen * (layout.shard_stage == 3)) / layout.shard
    if layout.shard_stage == 3:  # the unit at work, the next, and the message that brings it
        whole = head.gathered_bytes + sum(sorted(each.gathered_bytes for each in others)[-3:])
    whole += 10 * max(each.trained for each in (head, *others))  # a unit's gradient, its message and the answer
    if layout.shard_stage == 1:  # the shards of the gradients are made only as the whole ones are freed
        whole += 4 * trained * (1 - (not layout.offload) / layout.shard)
    pinned = shards - trained * state_bytes / layout.shard  # whose blocks are rounded up to powers of two
    return Held(whole, shards + pinned / 2) if layout.offload else Held(whole + shards)


def activation_memory(
    model: Decoder, backend: Backend, tokens: int, recompute: Recompute, layout: Layout, microbatches: int = 1
) -> float:
    """A pipeline's first stage keeps a micro-batch for each stage."""
    spec = model.spec
    q, kv, inner = (each / layout.tensor for each in (spec.heads, spec.kv_heads, spec.mlp_width))
    q, kv = q * spec.head_size, kv * spec.head_size
    # Values that a layer keeps for each token.
    mlp, projections = spec.width + 2 * inner, spec.width + 2 * q + 2 * kv
    mlp += spec.width * (spec.norm != "rms") + 2 * spec.width * bool(spec.residual_dropout)
    projections += spec.width * (spec.norm != "rms")  # only RMSNorm's output is computed again
    projections += 3 * q * spec.gated_attention
    product: float = (q + kv) * spec.qk_norm
    recurrent = 0.0  # values for each token, in such a layer's backward pass
    if spec.recurrence:  # the mean of the two kinds of layer
        heads, share = spec.recurrence.heads, len(spec.recurrence.layers) / spec.layers
        qk, v = heads.channels
        projections += share * (spec.width + qk + 3 * v - projections)
        # Each chunk keeps a state and its earlier rows, and a sequence's last chunk is half full.
        product += share * (1.3 * (v * heads.key_size + 3 * (qk + v)) / CHUNK - product)
        recurrent = 4 * (qk + v)
    kept = {
        "none": mlp + projections + product,
        "product": mlp + projections,
        "attention": mlp + spec.width,
        "layer": spec.width,
    }
    # Dropout keeps its input and its mask, and DoRA its output.
    adapted = sum(
        2 * layer.in_features * bool(layer.spec.dropout) + layer.out_features * layer.spec.dora
        for layer in adapters(model.model.layers).values()
    )
    per_token = layout.pipeline * len(stages(spec, layout.pipeline)[0]) * kept[recompute] + adapted * (
        recompute != "layer"
    )
    if backend.offload and not backend.compile:  # what compiled code saves stays on the device
        per_token = spec.layers * 2 * (q + kv) * (backend.flex and recompute == "none")
    saved = per_token * backend.weights.itemsize
    if layout.pipeline > 1:
        saved += min(microbatches, ROUND_PER_STAGE * layout.pipeline) * 2 * 4 * spec.width
    working = (max(7 * inner, recurrent) + 8 * spec.width) * backend.compute.itemsize  # one layer's backward pass
    head = (8 if backend.two_heads else 3) * min(tokens, backend.head_chunk) * spec.vocab_size * 4
    held = tokens * saved + max(tokens * working, head)
    fragmentation = min(0.2 * held, 0.5e9) if backend.device.type == "cpu" else 0  # measured with glibc
    return held + fragmentation


def available_memory(device: torch.device) -> int | None:
    """What this process could hold on the device in all; None if the device is absent."""
    if absence(device):
        return None
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    neighbours, held = world.local_size(), psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available + neighbours * held, *_container_limits()]) // neighbours


def _container_limits() -> Iterator[int]:
    """Docker and Slurm limit a process through cgroups, while psutil sees the whole host."""
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path(f"/sys/fs/cgroup/{controller}{level}", name).read_text())


def peak_memory(device: torch.device) -> int:
    """The most that the process has held: allocated on CUDA, resident on a CPU. MPS tells only the present figure."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # here ru_maxrss would include the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reuse_freed_memory() -> None:
    """glibc hands freed tensors back to the kernel, and faulting them in again takes a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that it allows


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception of its own for it."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in phrases)
