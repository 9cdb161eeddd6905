"""Turns a dataset of text into token files, holding a batch of documents at a time."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tunekit.data.datasets.text import text_of
from tunekit.data.sources import Record
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import UserError

_BATCH_ROWS = 1024


class Written(NamedTuple):
    files: int
    documents: int
    tokens: int
    empty: int  # rows without text


def write_token_files(
    records: Iterable[Record], column: str, tokenizer: ChatTokenizer, folder: Path, file_tokens: int
) -> Written:
    """Each file ends with the document that takes it to `file_tokens`."""
    dtype = np.dtype("<u2" if tokenizer.vocabulary.size <= 1 << 16 else "<u4")
    rows = count()
    counted = (record for record, _ in zip(records, rows, strict=False))
    remaining, written = _documents(counted, column, tokenizer), Written(0, 0, 0, 0)
    for number in count():
        if (ids := next(remaining, None)) is None:
            break
        with (folder / f"{number:05}.npy").open("wb") as file:
            documents = tokens = 0
            _write_header(file, dtype, 0)
            while ids is not None:
                file.write(np.array(ids, dtype).tobytes())
                documents, tokens = documents + 1, tokens + len(ids)
                ids = next(remaining, None) if tokens < file_tokens else None
            _write_header(file, dtype, tokens)
        written = Written(number + 1, written.documents + documents, written.tokens + tokens, 0)
    return written._replace(empty=next(rows) - written.documents)


def _documents(records: Iterable[Record], column: str, tokenizer: ChatTokenizer) -> Iterator[list[int]]:
    if not tokenizer.own_stop_ids:
        raise UserError("The tokenizer names no token that ends a text. Give its id with --eos-token-id.")
    remaining, opening, end = iter(records), tokenizer.vocabulary.opening, tokenizer.own_stop_ids[0]
    while batch := [_text(record, column) for record in islice(remaining, _BATCH_ROWS)]:
        for encoded in tokenizer.vocabulary.encode([text for text in batch if text.strip()]):
            yield [*opening, *encoded.ids, end]


def _text(record: Record, column: str) -> str:
    try:
        return text_of(record, column)
    except UserError as error:
        raise UserError(str(error).replace("dataset.column_map.text", "--column")) from error


def _write_header(file: BinaryIO, dtype: np.dtype, tokens: int) -> None:
    """NumPy pads a header so that its length stays the same as the array grows."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (tokens,)})
