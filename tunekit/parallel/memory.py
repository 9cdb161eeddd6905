"""Estimates a run's peak memory from the model's shape, and measures it."""

import ctypes
import platform
import sys

import psutil
import torch

from tunekit.adapters.lora import adapters
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend, absence
from tunekit.plan import Recompute

_RUNTIME = {"cpu": 100e6, "cuda": 1e9, "mps": 500e6}  # kernels, workspaces and the allocator's slack


def estimate_memory(model: Decoder, backend: Backend, tokens: int, recompute: Recompute) -> int:
    """Peak bytes on the device for a micro-batch of `tokens`. On a CPU that includes what the process holds now."""
    frozen = sum(each.numel() for each in model.parameters() if not each.requires_grad)
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    weights = frozen * backend.weights.itemsize + trained * 16  # with the gradient and Adam's two moments
    process = psutil.Process().memory_info().rss if backend.device.type == "cpu" else 0
    return int(process + _RUNTIME[backend.device.type] + weights + _activations(model, backend, tokens, recompute))


def _activations(model: Decoder, backend: Backend, tokens: int, recompute: Recompute) -> float:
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
    dropped = sum(2 * layer.in_features for layer in adapters(model).values() if layer.dropout)  # input and mask
    per_token = spec.layers * kept[recompute] + dropped * (recompute != "layer")
    saved = 0 if backend.offload else per_token * backend.weights.itemsize
    working = (7 * spec.mlp_width + 8 * spec.width) * backend.compute.itemsize  # one layer's backward pass
    head = 3 * min(tokens, backend.head_chunk) * spec.vocab_size * 4
    return tokens * saved + max(tokens * working, head)


def available_memory(device: torch.device) -> int | None:
    """What this process could hold on the device in all; None if the device is absent."""
    if absence(device):
        return None
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().available + psutil.Process().memory_info().rss


def peak_memory(device: torch.device) -> int:
    """The most that the process has held: allocated on CUDA, resident on a CPU. MPS tells only the present figure."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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
