"""Parks kept activations in the host's memory until the backward pass needs them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tunekit.ops.backend import Backend

WINDOW = 4  # tensors that are on the device while they travel, in either direction
Offload = Callable[[Tensor], Callable[[], Tensor]]  # takes a tensor, and returns what brings it back


def offloader(backend: Backend) -> Offload:
    """For one pass."""
    return _Overlapped(backend.device) if backend.kernels.offload == "overlapped" else _in_order


def _to_host(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor, non_blocking=True)


def _in_order(tensor: Tensor) -> Callable[[], Tensor]:
    """Both copies run on the compute stream, which waits for them."""
    return partial(_to_host(tensor).to, tensor.device, non_blocking=True)


@dataclass
class _Parked:
    on_host: Tensor
    on_device: Tensor | None
    copied: Any  # the event that ends its latest copy


class _Overlapped:
    """Copies on a second stream. The streams wait for each other's events, and the host waits for neither.

    The backward pass asks in about the reverse order, so each request also starts the few copies that come next.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._side = _side_stream(device)
        self._parked: dict[int, _Parked] = {}
        self._count = 0

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        self._side.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side):
            self._parked[self._count] = _Parked(_to_host(tensor), tensor, self._side.record_event())
        if oldest := self._parked.get(self._count - WINDOW):
            self._streams.current_stream().wait_event(oldest.copied)  # before its memory is used again
            oldest.on_device = None
        self._count += 1
        return partial(self._fetch, self._count - 1)

    def _fetch(self, number: int) -> Tensor:
        for each in range(number, number - WINDOW, -1):
            if (parked := self._parked.get(each)) and parked.on_device is None:
                self._start_back(parked)
        parked = self._parked.pop(number)
        self._streams.current_stream().wait_event(parked.copied)
        assert parked.on_device is not None
        return parked.on_device

    def _start_back(self, parked: _Parked) -> None:
        parked.on_device = torch.empty_like(parked.on_host, device=self._device)
        self._side.wait_stream(self._streams.current_stream())  # whose queued work may still use that memory
        with self._streams.stream(self._side):
            parked.on_device.copy_(parked.on_host, non_blocking=True)
            parked.copied = self._side.record_event()

    def __del__(self) -> None:
        """A pass that ends early frees tensors that a copy may still write."""
        if self._parked:
            self._streams.current_stream().wait_stream(self._side)


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()
