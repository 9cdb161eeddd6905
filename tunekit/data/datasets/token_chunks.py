"""Files of token ids, memory-mapped and cut into chunks of one length."""

import glob
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
import xxhash
from annotated_types import Gt

from tunekit.batch import Example, TokenSequence
from tunekit.data.examples.findings import Findings
from tunekit.data.examples.index import INDEX, Examples
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.disk import user_path
from tunekit.errors import Missing, UserError

Paths = str | Path | list[str]
Headerless = Literal["uint16", "uint32"] | None  # None is uint16, where the vocabulary fits that
_PROBED = 1 << 15  # ids at each end of a file, which are checked and fingerprinted before the run
_OPEN_FILES = 128


def token_files(
    tokenizer: ChatTokenizer,
    *,
    paths: Paths,
    sequence_length: Annotated[int, Gt(1)] | None = None,
    dtype: Headerless = None,
) -> "TokenFiles":
    """`paths` are files, folders of .npy files or patterns. `dtype` is that of files without NumPy's header.

    Each file is cut into chunks of `sequence_length`, by default `tokenizer.max_seq_len`, and its tail is dropped.
    """
    if (length := sequence_length or tokenizer.max_seq_len) is None:
        raise UserError("Token files need a length to be cut at. Set tokenizer.max_seq_len.")
    return TokenFiles(paths, length, dtype, tokenizer.vocabulary.size)


def missing_files(paths: Paths) -> list[str]:
    return [str(each) for each in _as_list(paths) if not _matches(each)]


class _File(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int  # in bytes
    ids: int


class TokenFiles(Examples):
    """Holds nothing for each chunk, so its memory does not grow with the tokens."""

    all_alike = True

    def __init__(self, paths: Paths, length: int, dtype: Headerless, vocabulary_size: int) -> None:
        self._paths, self._length, self._limit = paths, length, vocabulary_size
        self._dtype = np.dtype(dtype or "uint16") if dtype or vocabulary_size <= 1 << 16 else None
        self._mapped = lru_cache(_OPEN_FILES)(_map)

    @cached_property
    def _files(self) -> list[_File]:
        if missing := missing_files(self._paths):
            raise Missing(f"There is no token file {', '.join(missing[:3])}. `tunekit tokenize` makes them from text.")
        files = [_describe(path, self._dtype) for each in _as_list(self._paths) for path in _matches(each)]
        if not any(file.ids >= self._length for file in files):
            longest = max((file.ids for file in files), default=0)
            raise UserError(
                f"No token file of {self._paths} holds a chunk of {self._length:,} ids: the longest has {longest:,}. "
                "Lower the sequence length, or use more text."
            )
        return files

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The number of each file's first chunk, and last the count of all."""
        return np.cumsum([0, *(file.ids // self._length for file in self._files)])

    @cached_property
    def _digest(self) -> str:
        digest = xxhash.xxh3_128(str(self._length).encode())
        for file in (each for each in self._files if each.ids >= self._length):
            digest.update(str(file.ids).encode())
            for start in (0, max(0, file.ids - _PROBED)):
                digest.update(self._read(file, start, _PROBED).astype("<u4").tobytes())
        return digest.hexdigest()

    @cached_property
    def entries(self) -> np.ndarray:
        self.fingerprint()  # so that a wrong dtype or tokenizer shows before the run
        entry = np.zeros(1, INDEX)
        entry["tokens"] = entry["longest"] = self._length
        entry["targets"], entry["largest_id"] = self._length - 1, self._limit - 1
        return entry

    @property
    def findings(self) -> Findings:
        return Findings(len(self), {"plain text": len(self)}, [f"{file.path}, chunk" for file in self._files])

    def fingerprint(self) -> str:
        return self._digest

    def place(self, number: int) -> tuple[str, int]:
        file, chunk = self._locate(number)
        return f"{file.path}, chunk", chunk + 1

    def example(self, number: int) -> Example:
        file, chunk = self._locate(number)
        return Example(
            [TokenSequence(self._read(file, chunk * self._length, self._length), np.ones(self._length, bool))]
        )

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _locate(self, number: int) -> tuple[_File, int]:
        index = int(np.searchsorted(self._firsts, number, "right")) - 1
        return self._files[index], number - int(self._firsts[index])

    def _read(self, file: _File, start: int, count: int) -> np.ndarray:
        ids = np.array(self._mapped(file)[start : start + count])
        if len(outside := np.flatnonzero((ids < 0) | (ids >= self._limit))):
            hint = "" if file.offset else f", and that its ids are {file.dtype}, which `dtype` sets"
            raise UserError(
                f"{file.path} holds the id {ids[outside[0]]} at position {start + outside[0]:,}, but the vocabulary "
                f"has only {self._limit:,} tokens. Check that this tokenizer made the file{hint}."
            )
        return ids


def _as_list(paths: Paths) -> Sequence[str | Path]:
    return paths if isinstance(paths, list) else [paths]


def _matches(given: str | Path) -> list[Path]:
    if (path := user_path(given)).is_dir():
        return sorted(path.glob("[!.]*.npy"))
    return [path] if path.is_file() else sorted(Path(each) for each in glob.glob(str(path)) if os.path.isfile(each))


def _describe(path: Path, headerless: np.dtype | None) -> _File:
    try:
        with path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            array = np.load(path, mmap_mode="r")
            if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
                raise ValueError(f"it holds {array.dtype} values, not integer ids in rows")
            return _File(path, array.dtype, array.offset, array.size)
        if start.startswith((b"PK\x03\x04", b"\x1f\x8b\x08")):
            raise ValueError("it is compressed")
        is_utf8 = "\ufffd" not in start.decode(errors="replace")[:-1]
        if len(start) > 64 and is_utf8 and min(start) >= ord("\t"):  # frequent ids are small, so they have a low byte
            raise ValueError("it holds text")
        if headerless is None:  # any uint16 would pass for an id
            raise UserError(f"{path} has no header to tell the size of its ids. Set `dtype` beside `paths`, to uint32.")
        ids, rest = divmod(path.stat().st_size, headerless.itemsize)
        if rest:
            raise ValueError(f"its size is no multiple of {headerless.itemsize} bytes, so it may be cut short")
        return _File(path, headerless, 0, ids)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not a token file: {error}. `tunekit tokenize` makes them from text.") from error


def _map(file: _File) -> np.ndarray:
    return np.memmap(file.path, file.dtype, "r", file.offset, file.ids)
