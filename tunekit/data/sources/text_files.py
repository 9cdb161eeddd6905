"""Reads plain text as rows with one column, `text`."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal

from tunekit.data.sources.record import MAX_ROW_CHARS, TOO_LARGE, Record, bounded_lines
from tunekit.text import open_text

SampleBy = Literal["line", "paragraph", "document"]


def read_text_file(path: Path, sample_by: SampleBy) -> Iterator[Record]:
    with open_text(path) as file:
        if sample_by == "document":
            if (text := file.read(MAX_ROW_CHARS + 1)).strip():
                yield _record(path, 1, text)
            return
        for is_blank, lines in groupby(enumerate(bounded_lines(file), 1), lambda item: item[1].isspace()):
            if is_blank:
                continue
            for number, text in lines if sample_by == "line" else [_paragraph(lines)]:
                yield _record(path, number, text.removesuffix("\n"))


def _paragraph(lines: Iterator[tuple[int, str]]) -> tuple[int, str]:
    number, text = next(lines)
    for _, line in lines:
        if len(text) > MAX_ROW_CHARS + 1:  # too large even without its last line break
            break
        text += line
    return number, text


def _record(path: Path, number: int, text: str) -> Record:
    if len(text) > MAX_ROW_CHARS:
        return Record(str(path), "line", number, {}, TOO_LARGE)
    return Record(str(path), "line", number, {"text": text})
