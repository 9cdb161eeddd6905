"""Rectangular pieces of tensors: what one process of a split model holds, saves and reads back."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """Where a piece lies in its whole tensor."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def at(cls, start: Sequence[int], shape: Sequence[int]) -> "Box":
        return cls(tuple(start), tuple(first + size for first, size in zip(start, shape, strict=True)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        return cls.whole([max(stops) for stops in zip(*(box.stop for box in boxes), strict=True)])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(max(0, stop - start) for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def overlap(self, other: "Box") -> "Box":
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in the piece that `outer` describes."""
        return tuple(slice(a - at, b - at) for a, b, at in zip(self.start, self.stop, outer.start, strict=True))


def sources(wanted: Box, boxes: Sequence[Box]) -> list[Box]:
    """Those that `wanted` is made from. Even an empty piece needs one, for its dtype."""
    return [box for box in boxes if not box.overlap(wanted).is_empty] or [boxes[0]]


def assemble(wanted: Box, boxes: Sequence[Box], read: Callable[[Box], Tensor]) -> Tensor:
    """The piece `wanted`, from those at `boxes`, of which one at a time is read."""
    if wanted in boxes:
        return read(wanted)
    result = None
    for box in sources(wanted, boxes):
        piece, common = read(box), box.overlap(wanted)
        result = torch.empty(wanted.shape, dtype=piece.dtype) if result is None else result
        if not common.is_empty:
            result[common.within(wanted)] = piece[common.within(box)]
    assert result is not None
    return result
