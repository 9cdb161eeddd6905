"""Which device, number formats and kernels a run uses."""

import re
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from tunekit.errors import UserError
from tunekit.plan import DEVICE
from tunekit.terminal import note

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# A backend's switches, in the order in which each builds on those before it
FAST_PATHS = {
    "offload": "activation offloading",
    "flex": "fused attention",
    "fla": "flash-linear-attention",
    "compile": "torch.compile",
}


@dataclass(frozen=True)
class Backend:
    device: torch.device
    weights: torch.dtype  # of frozen weights
    compute: torch.dtype  # of matrix products
    flex: bool = False  # one fused attention kernel, in place of the portable blocks
    compile: bool = False
    offload: bool = False  # kept activations wait in the host's memory
    fla: bool = False  # flash-linear-attention's kernel for recurrent layers, in place of the portable chunks
    two_heads: bool = False  # a teacher's logits exist beside the model's

    def plain(self) -> "Backend":
        """Without the kernels and the tricks that only pay in training."""
        return replace(self, **dict.fromkeys(FAST_PATHS, False))  # type: ignore[arg-type]

    @property
    def saved(self) -> torch.dtype:
        """What fp32 activations are narrowed to for the backward pass. The residual stream can overflow fp16."""
        return torch.float32 if self.weights == torch.float32 else torch.bfloat16

    @property
    def multiple(self) -> int:
        """Token counts are rounded up to this. Only fp32 products on a CPU cost nothing for a new shape."""
        shape_free = self.device.type == "cpu" and self.compute == torch.float32 and not (self.compile or self.flex)
        return 1 if shape_free else 128

    @property
    def streams_head(self) -> bool:
        """fp32 runs get compared with other trainers, so they keep torch's softmax and its rounding (about 1e-4)."""
        return self.weights != torch.float32

    @property
    def head_chunk(self) -> int:
        """The whole rows of logits that exist at a time, for a scoring function that needs them."""
        return (256 if self.two_heads else 1024) if self.device.type == "cuda" else 128

    @property
    def head_tile(self) -> int:
        """The logits that exist at a time otherwise. On a CPU they fit the cache."""
        return 1 << 20 if self.device.type == "cpu" else 1 << 26


def choose_backend(device: str, dtype: str, *, compile: bool = False, offload: bool = False) -> Backend:
    """The device need not be present, so that a run can be checked on another machine."""
    if dtype not in (*DTYPES, "auto"):
        raise UserError(f"dtype cannot be {dtype!r}. Choose bf16, fp16, fp32 or auto.")
    if device == "auto":
        device = next(kind for kind in ("cuda", "mps", "cpu") if _count(kind))
    if not re.fullmatch(DEVICE, device):
        raise UserError(f"device cannot be {device!r}. Choose cpu, cuda, cuda:N, mps or auto.")
    chosen = torch.device(device)
    if dtype == "auto":
        dtype = "fp16" if chosen.type == "cuda" and not _has_fast_bf16(chosen) else "bf16"
    compute = DTYPES[dtype]
    if dtype == "bf16" or (dtype == "fp16" and chosen.type == "cpu"):  # a CPU's fp16 products are far too slow
        compute = torch.bfloat16 if _has_fast_bf16(chosen) else torch.float32
    return Backend(
        chosen, DTYPES[dtype], compute, _is_ampere_or_later(chosen), compile, offload and device[:4] == "cuda"
    )


def with_fla(backend: Backend) -> Backend:
    """For a model with recurrent layers. The library's kernel needs a recent GPU and 16-bit products."""
    if not _is_ampere_or_later(backend.device) or backend.compute == torch.float32:
        return backend
    if not (found := find_spec("fla") is not None):
        note("The recurrent layers would run faster with flash-linear-attention: pip install 'tunekit[fla]'")
    return replace(backend, fla=found)


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, each in DTYPES.items() if each == dtype)


def absence(device: torch.device) -> str | None:
    """Why the device cannot be used, if it cannot."""
    if (device.index or 0) < (count := _count(device.type)):
        return None
    return (
        f"device={device}, but PyTorch finds {count or 'no'} {device.type} device{'s' * (count > 1)} on this machine. "
        "Set device=auto to use what there is, or device=cpu."
    )


def _count(kind: str) -> int:
    return torch.cuda.device_count() if kind == "cuda" else int(kind != "mps" or torch.backends.mps.is_available())


def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and (bool(absence(device)) or torch.cuda.get_device_capability(device) >= (8, 0))


def _has_fast_bf16(device: torch.device) -> bool:
    """Without hardware for it, a bf16 product runs many times slower than converting to fp32 first."""
    if device.type == "cpu":
        # Where a virtual machine hides AMX, Intel's other bf16 instructions run at half the speed of fp32.
        has = torch.cpu.get_capabilities()
        return bool(has.get("amx_bf16") or (has.get("avx512_bf16") and "Intel" not in has["cpu_name"]))
    return device.type == "mps" or _is_ampere_or_later(device)
