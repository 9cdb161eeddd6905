"""The ranks of a run, which are its processes. Rank 0 is the leader; alone, a process leads a world of one."""

import json
import os
import sys
from typing import Any, TypeVar

Value = TypeVar("Value")
_MESSAGE_BYTES = 1024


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


def gathered_json(value: Any, room: int = _MESSAGE_BYTES) -> list[Any]:
    """As `gathered`, for a small value that JSON can hold: it takes one collective, and nothing is pickled.

    A plain all-reduce would not do, since a rank without rows does not know the names of the others' figures.
    """
    if size() == 1:
        return [value]
    torch, text = sys.modules["torch"], json.dumps(value).encode()
    message = len(text).to_bytes(8) + text[:room].ljust(room)
    received = torch.empty(size(), len(message), dtype=torch.uint8)
    torch.distributed.all_gather(list(received), torch.frombuffer(bytearray(message), dtype=torch.uint8))
    messages = [row.tobytes() for row in received.numpy()]
    if (longest := max(int.from_bytes(each[:8]) for each in messages)) > room:
        return gathered_json(value, longest)
    return [json.loads(each[8:]) for each in messages]


def _joined() -> Any:
    """Asking must not import torch, which commands such as `validate` can do without."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
