"""A model folder's safetensors files, read one tensor at a time and written one shard at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunekit.errors import UserError
from tunekit.text import read_json, write_json

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
SHARD_BYTES = 500_000_000


class WeightFiles:
    """Opening reads only the files' headers."""

    def __init__(self, folder: Path, names: Sequence[str] | None = None) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for path in (folder / name for name in names or _listed(folder)):
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    if self._files.setdefault(key, path) != path:
                        raise UserError(f"{key} is in both {self._files[key]} and {path}. Keep one set of weights.")
                    self.shapes[key] = tuple(file.get_slice(key).get_shape())

    def read(self, key: str) -> Tensor:
        with _opened(self._files[key]) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def read_rows(self, key: str, start: int, stop: int) -> Tensor:
        with _opened(self._files[key], backend="mmap") as file:
            rows: Tensor = file.get_slice(key)[start:stop].clone()
        return rows


def write_weights(folder: Path, sizes: Mapping[str, int], make: Callable[[str], Tensor]) -> None:
    """Write `make(key)` for each key of `sizes` (in bytes). Only one shard's tensors exist at a time."""
    shards: list[list[str]] = []
    room = 0
    for key, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(key)
        room -= size
    weight_map: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        name = _SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / name, {key: make(key) for key in keys})
        weight_map |= dict.fromkeys(keys, name)
    if len(shards) > 1:
        write_json(folder / _INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file({key: value.detach().cpu().contiguous() for key, value in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask


def _listed(folder: Path) -> list[str]:
    if (folder / _SINGLE).is_file():
        return [_SINGLE]
    if (folder / _INDEX).is_file():
        return sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
    if names := sorted(path.name for path in folder.glob("model-*.safetensors")):
        return names
    raise UserError(
        f"{folder} has no {_SINGLE} or {_INDEX}. tunekit reads weights only as safetensors; "
        "transformers' save_pretrained converts other formats."
    )


@contextmanager
def _opened(path: Path, backend: str = "pread") -> Iterator[Any]:
    """Mapped pages would count as the process's memory, so whole tensors are read with pread."""
    try:
        with safe_open(path, "pt", backend=backend) as file:
            yield file
    except FileNotFoundError as error:
        raise UserError(f"The weight file {path} is missing. Download the model again.") from error
    except SafetensorError as error:
        raise UserError(f"{path} is damaged or is not a safetensors file ({error}). Download it again.") from error
