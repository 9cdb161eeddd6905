"""Decides how each activation waits for the backward pass: narrowed, on the host, or not at all."""

from collections.abc import Callable

import torch
from torch import Tensor

from tunekit.modules.backend import Backend


def remakeable(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Mark `output` as cheap to compute again from `inputs`, which the backward pass keeps anyway."""
    output.__dict__["remake"] = function, inputs
    return output


class LeanSaving(torch.autograd.graph.saved_tensors_hooks):
    """Within this context, marked activations are dropped and the others are kept as the backend says."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(self._keep, _Kept.take)
        self._backend = backend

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
        stored, dtype, device = tensor.detach(), tensor.dtype, tensor.device
        if tensor.is_leaf:  # constants, such as rotary angles, stay exact and in place
            return lambda: stored
        if self._backend.compile and torch.empty_like(stored, device="meta").stride() != stored.stride():
            return lambda: stored  # a copy would close its gaps, and compiled code relies on the strides
        if dtype == torch.float32:
            stored = stored.to(self._backend.saved)
        if self._backend.offload:  # both copies run on the compute stream, so they stay in order
            stored = torch.empty_like(stored, device="cpu", pin_memory=True).copy_(stored, non_blocking=True)
        return lambda: stored.to(device, non_blocking=True).to(dtype)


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
