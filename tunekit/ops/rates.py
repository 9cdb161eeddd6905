"""How fast a device multiplies matrices and moves bytes."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.cards import CARDS
from tunekit.ops import device_cache
from tunekit.ops.backend import Backend

_STREAMING = 0.85  # of a card's stated bandwidth, which a plain kernel is assumed to reach


class Rates(NamedTuple):
    flops: float  # a second, in the backend's products
    bandwidth: float  # bytes read and written a second


def rates(backend: Backend) -> Rates | None:
    """Measured once on a device that is here, and from the maker's figures for a named card."""
    if backend.is_here:
        return Rates(product_rate(backend.device, backend.compute), bandwidth(backend.device))
    return nominal_rates(backend) if backend.card else None


def nominal_rates(backend: Backend) -> Rates:
    """Those of the GPU's card, or of the listed one that is most like it. Nothing is run."""
    major, minor = backend.capability
    likeness = {card: (abs(card.capability[0] - major), abs(card.capability[1] - minor)) for card in CARDS.values()}
    card = backend.card or min(reversed(likeness), key=likeness.__getitem__)
    tflops = card.fp32_tflops if backend.compute == torch.float32 else card.half_tflops
    return Rates(1e12 * tflops * card.sustained, 1e9 * card.gigabytes_per_second * _STREAMING)


def product_rate(device: torch.device, dtype: torch.dtype, *, afresh: bool = False) -> float:
    """The best FLOP/s of a square product. Sizes stop growing once that is slow, as emulated bf16 is."""

    def measure() -> float:
        best = 0.0
        for size in (256, 512, 1024, 2048, 4096, 8192):
            a = torch.randn(size, size, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
            seconds = _least_seconds(a.matmul, a)
            best = max(best, 2 * size**3 / seconds)
            if seconds > 0.01:
                break
        return best

    return _best(device, ("product rate", dtype), measure, afresh)


def bandwidth(device: torch.device, *, afresh: bool = False) -> float:
    """Of a copy that no cache holds."""

    def measure() -> float:
        source, target = torch.ones(2, 1 << (25 if device.type == "cpu" else 27), device=device)
        return 2 * source.nbytes / _least_seconds(lambda x: torch.neg(x, out=target), source)

    return _best(device, "bandwidth", measure, afresh)


def _best(device: torch.device, question: object, measure: Callable[[], float], afresh: bool) -> float:
    """The best rate that was ever measured here. A machine that is busy for a moment only ever measures too low."""
    earlier = device_cache.answer(device, question, measure)
    return device_cache.answer(device, question, lambda: max(earlier, measure()), afresh=afresh)


def _least_seconds(function: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """Of five tries. A GPU gets several calls at a time, so that the wait for it counts little."""
    calls, times = 1 if x.is_cpu else 8, []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(x)
        result.view(-1)[0].item()
        times.append((time.perf_counter() - start) / calls)
    return min(times)
