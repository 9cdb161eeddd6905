"""Starts the Triton kernels by name, so that a pass can be traced where Triton is not installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

_TILE = 2048  # values that a program takes at a time, unless one row has more
_PER_THREAD = 16  # more would not fit in the registers


class Launch(NamedTuple):
    name: str  # "file.function", under triton_kernels/
    programs: int | tuple[int, ...]
    arguments: tuple[Tensor | int | float | None, ...]
    constants: dict[str, Any]  # that it is compiled for, and `num_warps`

    @property
    def kernel(self) -> Any:
        file, function = self.name.split(".")
        return getattr(import_module(f"tunekit.ops.triton_kernels.{file}"), function)

    @property
    def tensors(self) -> list[Tensor]:
        """A tensor that is both read and written is given twice."""
        return [each for each in self.arguments if isinstance(each, Tensor)]


_watchers: list[Callable[[Launch], None]] = []


def launch(
    name: str, programs: int | tuple[int, ...], *arguments: Tensor | int | float | None, **constants: Any
) -> None:
    """If the first tensor is empty or has only a shape, nothing runs."""
    call = Launch(name, programs, arguments, constants)
    first = call.tensors[0]
    if not first.numel():
        return
    for watcher in _watchers:
        watcher(call)
    if not (first.is_meta or isinstance(first, FakeTensor)):
        call.kernel[programs if isinstance(programs, tuple) else (programs,)](*arguments, **constants)


@contextmanager
def watching(watcher: Callable[[Launch], None]) -> Iterator[None]:
    """Calls `watcher` with each launch, which torch's dispatcher does not see."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def tile(width: int, size: int = _TILE) -> dict[str, int]:
    """The constants of a kernel whose programs each take ROWS whole rows, in blocks of BLOCK columns."""
    block = 1 << (width - 1).bit_length()
    rows = max(1, size // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(32, max(4, rows * block // (32 * _PER_THREAD)))}


def count_of(total: int, each: int) -> int:
    """The programs that cover `total`."""
    return -(-total // each)
