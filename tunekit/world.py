"""The processes of a run, as torch.distributed knows them. Alone, a process is the leader of a world of one."""

import os
import sys
from typing import Any, TypeVar

Value = TypeVar("Value")


def size() -> int:
    return distributed.get_world_size() if (distributed := _joined()) else 1


def rank() -> int:
    return distributed.get_rank() if (distributed := _joined()) else 0


def is_leader() -> bool:
    """The leader alone prints, and writes the run's folder."""
    return rank() == 0


def local_size() -> int:
    """The processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", size())) if _joined() else 1


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", rank())) if _joined() else 0


def gathered(value: Value) -> list[Value]:
    """Each process's value, the leader's first. Every process must call this at the same point."""
    values = [value] * size()
    if distributed := _joined():
        distributed.all_gather_object(values, value)
    return values


def _joined() -> Any:
    """Asking must not import torch, which commands such as `validate` can do without."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
