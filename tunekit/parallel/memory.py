"""Estimates a run's peak memory from the model's shape, and measures it."""

import ctypes
import platform
import sys
from collections.abc import Iterator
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
from tunekit.parallel.layouts import Layout, stages
from tunekit.parallel.tensor import cut_axis
from tunekit.plan import Recompute

ADAM_STATE = 8  # bytes for each trained value
_RUNTIME = {"cpu": 100e6, "cuda": 1e9, "mps": 500e6}  # kernels, workspaces and the allocator's slack
ROUND_PER_STAGE = 8  # micro-batches that a pipeline runs at a time, with a buffer for each


class Held(NamedTuple):
    device: float
    host: float = 0  # what is offloaded


def fixed_memory(model: Decoder, backend: Backend, layout: Layout, state_bytes: float = ADAM_STATE) -> Held:
    """The fullest process's peak bytes, less its activations. On a CPU that includes what the process holds now."""
    units = {f"model.layers.{index}": layer for index, layer in model.model.layers.items()}
    sizes = {name: _size(layer, backend, layout.tensor) for name, layer in units.items()}
    narrow = all(gathers_narrow(layer, backend) for layer in units.values())
    options = []
    for stage in stages(model.spec, layout.pipeline):
        ends = [each for name, each in model.named_parameters() if ".layers." not in name and model.reads(name, stage)]
        own = _Size(
            sum(each.numel() for each in ends if not each.requires_grad) * backend.weights.itemsize,
            sum(each.numel() for each in ends if each.requires_grad),
        )
        layers = [size for name, size in sizes.items() if model.reads(name, stage)]
        held = _weight_memory(own, layers, layout, state_bytes, 2 if narrow else 4)
        # A trained head's gradient is summed over its chunks, beside the one that the step has gathered.
        head = model.lm_head.weight
        options.append((held.device + 8 * head.numel() * head.requires_grad * model.reads("lm_head", stage), held.host))
    device, host = map(max, zip(*options, strict=True))
    if backend.device.type == "cpu":
        device, host = device + host + psutil.Process().memory_info().rss, 0
    return Held(device + _RUNTIME[backend.device.type], host)


def gathers_narrow(layer: nn.Module, backend: Backend) -> bool:
    """Sharded fp32 weights travel in bf16 where products would round them to that anyway. DoRA's gain must not be."""
    return backend.compute == torch.bfloat16 and not adapters(layer)


class _Size(NamedTuple):
    frozen_bytes: float
    trained: float


def _size(layer: nn.Module, backend: Backend, peers: int) -> _Size:
    quantised = {each.weight for each in layer.modules() if isinstance(each, Linear) and each.quantised}
    frozen = trained = 0.0
    for name, each in layer.named_parameters():
        count = each.numel() / (1 if cut_axis(name) is None else peers)
        trained += count * each.requires_grad
        frozen += (
            count * (not each.requires_grad) * (BYTES_PER_WEIGHT if each in quantised else backend.weights.itemsize)
        )
    return _Size(frozen, trained)


def _weight_memory(ends: _Size, layers: list[_Size], layout: Layout, state_bytes: float, gathered_bytes: int) -> Held:
    """Weights, gradients and optimizer state."""
    frozen, trained = map(sum, zip(ends, *layers, strict=True))
    if not layout.sharded:
        return Held(frozen + trained * (8 + state_bytes))
    shards = (trained * (8 + state_bytes) + frozen * (layout.shard_stage == 3)) / layout.shard
    whole = ends.frozen_bytes + 4 * ends.trained
    copies = [each.frozen_bytes + gathered_bytes * each.trained for each in layers]
    whole += 3 * max(copies) if layout.shard_stage == 3 else sum(copies)  # this layer's, the next, and its message
    whole += 8 * max(each.trained for each in (ends, *layers))  # a unit's gradient, and its message
    if layout.shard_stage == 1:  # the shards of the gradients are made only as the whole ones are freed
        whole += 4 * trained * (1 - (not layout.offload) / layout.shard)
    return Held(whole, shards) if layout.offload else Held(whole + shards)


def activation_memory(
    model: Decoder, backend: Backend, tokens: int, recompute: Recompute, layout: Layout, microbatches: int = 1
) -> float:
    """A pipeline's first stage keeps a micro-batch for each stage, which is as much as all layers keep of one."""
    spec = model.spec
    q, kv, inner = (each / layout.tensor for each in (spec.heads, spec.kv_heads, spec.mlp_width))
    q, kv = q * spec.head_size, kv * spec.head_size
    # Values that a layer keeps for each token.
    mlp, projections = spec.width + 2 * inner, spec.width + 2 * q + 2 * kv
    kept = {
        "none": mlp + projections + (q + kv) * spec.qk_norm,
        "product": mlp + projections,
        "attention": mlp + spec.width,
        "layer": spec.width,
    }
    # Dropout keeps its input and its mask, and DoRA its output.
    adapted = spec.layers * sum(
        2 * layer.in_features * bool(layer.spec.dropout) + layer.out_features * layer.spec.dora
        for layer in adapters(model.model.layers["0"]).values()
    )
    per_token = spec.layers * kept[recompute] + adapted * (recompute != "layer")
    if backend.offload and not backend.compile:  # what compiled code saves stays on the device
        per_token = spec.layers * 2 * (q + kv) * (backend.flex and recompute == "none")
    saved = per_token * backend.weights.itemsize
    if layout.pipeline > 1:
        saved += min(microbatches, ROUND_PER_STAGE * layout.pipeline) * 2 * 4 * spec.width
    working = (7 * inner + 8 * spec.width) * backend.compute.itemsize  # one layer's backward pass
    head = 3 * min(tokens, backend.head_chunk) * spec.vocab_size * 4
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
