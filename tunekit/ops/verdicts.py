"""Compares one form of an operation, on its device, with the reference in fp32 on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from tunekit.errors import UserError
from tunekit.ops import device_cache
from tunekit.ops.backend import Backend, is_out_of_memory
from tunekit.ops.trials import TRIALS, Draws, Shapes

_REFERENCE = Backend(torch.device("cpu"), torch.float32, torch.float32)
# Of the worst row. For 16 bits that is two steps of the format; in fp32, long sums and fast exponentials decide.
_TOLERANCE = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2e-5}
_CHAINS = {"attention": 2, "recurrence": 2}  # times that, where many roundings follow one another


class Verdict(NamedTuple):
    operation: str
    form: str
    tolerance: float
    error: float | None = None
    failure: str | None = None  # why it did not run

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.tolerance

    @property
    def fault(self) -> str:
        if self.error is None:
            return f"failed ({self.failure})"
        return f"is off by {self.error:.2g}, where {self.tolerance:.2g} is allowed"


def check(operation: str, backend: Backend, shapes: Shapes, *, afresh: bool = False) -> Verdict:
    """Of the form that `backend` names. A measured error is kept; a failure is not, since its cause may be mended."""
    form = getattr(backend.kernels, operation)
    verdict = Verdict(operation, form, _TOLERANCE[backend.compute] * _CHAINS.get(operation, 1))
    question = operation, backend.kernels, backend.weights, backend.compute, shapes
    try:
        # torch.compile needs a compiler at every start, so an earlier success says little.
        error = device_cache.answer(
            backend.device, question, lambda: _error(operation, backend, shapes), afresh=afresh or form == "compiled"
        )
    except Exception as failure:  # compilers and drivers raise all sorts
        if is_out_of_memory(failure):
            raise UserError(
                f"Out of memory on {backend.device} in the small check of its kernels. "
                "End the other programs that use it, or choose another device."
            ) from failure
        lines = str(failure).strip().splitlines() or [""]
        return verdict._replace(failure=f"{type(failure).__name__}: {lines[0]}")
    return verdict._replace(error=error)


def _error(operation: str, backend: Backend, shapes: Shapes) -> float:
    with torch.enable_grad():
        results, expected = (TRIALS[operation](Draws(each, backend, shapes)) for each in (backend, _REFERENCE))
    return max(_worst_row(got.cpu().double(), true.double()) for got, true in zip(results, expected, strict=True))


def _worst_row(got: Tensor, true: Tensor) -> float:
    """Relative to that row or to a typical one, whichever is larger. One wrong row would be lost in a total."""
    rows = len(true) if true[0].numel() >= 32 else 1
    errors, sizes = (got - true).reshape(rows, -1).norm(dim=1), true.reshape(rows, -1).norm(dim=1)
    return float((errors / sizes.clamp_min(sizes.square().mean().sqrt())).nan_to_num(nan=1, posinf=1).max())
