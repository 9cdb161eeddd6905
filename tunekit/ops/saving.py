"""Decides how each activation waits for the backward pass: narrowed, on the host, or not at all."""

from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.offload import offloader


def remakeable(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Mark `output` as cheap to compute again from `inputs`, which the backward pass keeps anyway."""
    if torch.is_grad_enabled():
        output.__dict__["remake"] = function, inputs
    return output


class LeanSaving(torch.autograd.graph.saved_tensors_hooks):
    """Within this context, marked activations are dropped and the others are kept as the backend says."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(self._keep, _Kept.take)
        self._narrow = backend.saved
        self._offload = offloader(backend) if backend.offload else None

    def _keep(self, tensor: Tensor) -> "_Kept":
        if isinstance(tensor, torch.nn.Parameter):
            return _Kept(lambda: tensor)
        # Several operations may save one tensor, and they share one stand-in.
        if (kept := tensor.__dict__.get("kept")) is None:
            kept = _Kept(self._restorer(tensor))
            if not tensor.is_leaf:
                tensor.__dict__["kept"] = kept
        kept.takers += 1
        return kept

    def _restorer(self, tensor: Tensor) -> Callable[[], Tensor]:
        if remake := tensor.__dict__.get("remake"):
            function, inputs = remake[0], [self._keep(each) for each in remake[1]]
            return lambda: function(*(each.take() for each in inputs))
        stored, dtype = tensor.detach(), tensor.dtype
        if tensor.is_leaf:  # constants, such as rotary angles, stay exact and in place
            return lambda: stored
        if dtype == torch.float32:
            stored = stored.to(self._narrow)
        if self._offload is None:
            return lambda: stored.to(dtype)
        fetch = self._offload(stored)
        return lambda: fetch().to(dtype)


class _Kept:
    """Restores a tensor once, and holds it until the last operation that saved it has taken it."""

    def __init__(self, restore: Callable[[], Tensor]) -> None:
        self.takers = 0
        self._restore = restore
        self._value: Tensor | None = None

    def take(self) -> Tensor:
        value = self._restore() if self._value is None else self._value
        self.takers -= 1
        self._value = value if self.takers > 0 else None
        return value
