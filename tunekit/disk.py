"""Paths, and writes that a crash or a full disk cannot leave half done."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from tunekit.errors import UserError


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `folder` once it is whole and on the disk."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in (*partial.iterdir(), partial):
            sync(path)
        remove(folder)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def writing(what: object, advice: str = "") -> Iterator[None]:
    """Turns a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {what}: {error.strerror or error}. {advice}".rstrip()) from error


def refuse_unless_free(folder: Path, setting: str) -> None:
    """What is published takes its folder's place, so that folder must be new or empty, and replaceable."""
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists, and tunekit never overwrites it. Set {setting} to a new folder.")
    if folder.resolve() == Path.cwd() or os.path.ismount(folder):
        raise UserError(f"A new folder cannot take the place of {folder}. Set {setting} to a new folder inside it.")


def remove(folder: Path) -> None:
    """The folder loses its name first, so that it is never found with some of its files gone."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed), ignore_errors=True)


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, "utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("TUNEKIT_CACHE") or platformdirs.user_cache_dir("tunekit"))


def user_path(path: str | Path) -> Path:
    """Expands `~`. Unlike Path.expanduser, it leaves a typo such as `~runs` as it is instead of raising."""
    return Path(os.path.expanduser(path))


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())
