"""Keeps what was measured on a device, for as long as the device, the libraries and this package stay the same."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
import xxhash

from tunekit.disk import cache_folder
from tunekit.ops.backend import device_name
from tunekit.publishing import replace_text


def answer(device: torch.device, question: object, measure: Callable[[], float], *, afresh: bool = False) -> float:
    """`question` is known by its repr."""
    key = question, device_name(device), library_versions(), _source(), os.environ.get("TRITON_INTERPRET")
    path = cache_folder() / "devices" / f"{xxhash.xxh3_128_hexdigest(repr(key).encode())}.json"
    with suppress(OSError, TypeError, ValueError):  # absent, or damaged
        if not afresh:
            return float(json.loads(path.read_text()))
    value = measure()
    with suppress(OSError):  # without a cache, the next start measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(value))
    return value


@cache
def library_versions() -> dict[str, str]:
    """Of those that are installed."""
    found = {"torch": str(torch.__version__)}
    for name in ("triton", "fla-core"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


@cache
def _source() -> str:
    return xxhash.xxh3_128_hexdigest(
        b"".join(each.read_bytes() for each in sorted(Path(__file__).parent.rglob("*.py")))
    )
