"""Estimates a run's peak memory from the model's shape, and measures it."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend, absence
from tunekit.modules.linear import Linear
from tunekit.modules.nf4 import BYTES_PER_WEIGHT
from tunekit.plan import Recompute

ADAM_STATE = 8  # bytes for each trained value
_RUNTIME = {"cpu": 100e6, "cuda": 1e9, "mps": 500e6}  # kernels, workspaces and the allocator's slack


def estimate_memory(
    model: Decoder, backend: Backend, tokens: int, recompute: Recompute, state_bytes: float = ADAM_STATE
) -> int:
    """Peak bytes on the device for a micro-batch of `tokens`. On a CPU that includes what the process holds now."""
    frozen = sum(each.numel() for each in model.parameters() if not each.requires_grad)
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    weights = frozen * backend.weights.itemsize + trained * (8 + state_bytes)  # with its gradient
    # A trained head's gradient is summed over its chunks, beside the one that the step has gathered.
    weights += 2 * 4 * model.lm_head.weight.numel() * model.lm_head.weight.requires_grad
    quantised = sum(each.weight.numel() for each in model.modules() if isinstance(each, Linear) and each.quantised)
    weights -= int(quantised * (backend.weights.itemsize - BYTES_PER_WEIGHT))
    process = psutil.Process().memory_info().rss if backend.device.type == "cpu" else 0
    return int(process + _RUNTIME[backend.device.type] + weights + activation_memory(model, backend, tokens, recompute))


def activation_memory(model: Decoder, backend: Backend, tokens: int, recompute: Recompute) -> float:
    spec = model.spec
    q, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    # Values that a layer keeps for each token.
    mlp, projections = spec.width + 2 * spec.mlp_width, spec.width + 2 * q + 2 * kv
    kept = {
        "none": mlp + projections + (q + kv) * spec.qk_norm,
        "product": mlp + projections,
        "attention": mlp + spec.width,
        "layer": spec.width,
    }
    # Dropout keeps its input and its mask, and DoRA its output.
    adapted = sum(
        2 * layer.in_features * bool(layer.spec.dropout) + layer.out_features * layer.spec.dora
        for layer in adapters(model.model).values()
    )
    per_token = spec.layers * kept[recompute] + adapted * (recompute != "layer")
    if backend.offload and not backend.compile:  # what compiled code saves stays on the device
        per_token = spec.layers * 2 * (q + kv) * (backend.flex and recompute == "none")
    saved = per_token * backend.weights.itemsize
    working = (7 * spec.mlp_width + 8 * spec.width) * backend.compute.itemsize  # one layer's backward pass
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
