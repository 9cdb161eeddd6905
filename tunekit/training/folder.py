"""A run's output folder. Nothing that is already in it is ever overwritten."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from tunekit.errors import UserError

_OUTPUTS = ("config.yaml", "metrics.jsonl", "adapter", "model")


class RunFolder:
    """`settings` are recorded in config.yaml."""

    def __init__(self, path: str | Path, settings: Mapping[str, Any] | None = None) -> None:
        self.path = Path(path).expanduser()
        self.settings = dict(settings or {})

    def check(self, base_model: str | Path) -> None:
        if self.path.resolve() == Path(base_model).expanduser().resolve():
            raise UserError(f"output_dir {self.path} is the base model's own folder. Set output_dir to another one.")
        check_unused(self.path, _OUTPUTS, "output_dir")

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
                file.write(OmegaConf.to_yaml(_escaped(self.settings)))
        except FileExistsError as error:
            raise UserError(f"Another run has just taken {self.path}. Start again, in a new output_dir.") from error
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.") from error


def check_unused(folder: Path, names: tuple[str, ...], key: str) -> None:
    if used := [name for name in names if os.path.lexists(folder / name)]:
        raise UserError(
            f"{folder} already holds {', '.join(used)}, which tunekit never overwrites. "
            f"Set {key} to a new folder, or move that one away."
        )
    if not (parent := nearest_existing(folder)).is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{key} {folder} cannot be written: {parent} is not a writable folder.")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Write under a temporary name, so that a folder with the final name is always whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        partial.rename(folder)
    except OSError as error:
        raise UserError(f"Could not write {folder}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _escaped(value: Any) -> Any:
    """Text that holds `${` must read back as text."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
