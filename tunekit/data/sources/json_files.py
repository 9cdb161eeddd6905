"""Reads JSON and JSON Lines, told apart by their contents and not by their extension."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from tunekit.data.sources.record import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    TOO_DEEP,
    TOO_LARGE,
    Record,
    RowProblem,
    bounded_lines,
    checked_record,
)
from tunekit.errors import UserError, suggest
from tunekit.text import open_text, read_text

_SAMPLE_LINES = 20
_VISIBLE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
# Signs that a file's only object is itself a row, and not a wrapper around the rows.
_ROW_KEYS = {"messages", "prompt", "instruction", "question", "text"}
_TURN_KEYS = {"role", "from", "speaker"}


def read_json_file(path: Path, field: str | None) -> Iterator[Record]:
    origin = str(path)
    with open_text(path) as file:
        lines = ((number, line) for number, line in enumerate(bounded_lines(file), 1) if not line.isspace())
        head = list(islice(lines, _SAMPLE_LINES))
        if field is None and _is_json_lines([line.strip() for _, line in head]):
            for number, line in chain(head, lines):
                yield _line_record(origin, number, line)
            return
    yield from _document_records(path, field)


def _is_json_lines(head: list[str]) -> bool:
    """Whether some line is a whole object that the next does not continue. Any line will do: line 1 may be broken."""
    if len(head) < 2 or (head[0].startswith("[") and not head[0].endswith("]")):
        return False
    followed = pairwise([*head, ""] if len(head) < _SAMPLE_LINES else head)
    return any(not after.startswith((",", "]", "}")) and _line_record("", 0, line).row for line, after in followed)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RowProblem(f"the key {key!r} is given twice in one object. Remove or rename one.")
    return value


def _unique_keys_or_problem(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RowProblem:
    try:
        return _unique_keys(pairs)
    except RowProblem as problem:
        return problem


_decode_line = json.JSONDecoder(object_pairs_hook=_unique_keys).decode
_decode_at = json.JSONDecoder(object_pairs_hook=_unique_keys_or_problem).raw_decode


def _line_record(origin: str, number: int, line: str) -> Record:
    if len(line) > MAX_ROW_CHARS:
        return Record(origin, "line", number, {}, TOO_LARGE)
    try:
        row = _decode_line(line.rstrip())
    except (ValueError, RecursionError, RowProblem) as error:
        return Record(origin, "line", number, {}, _explain(error))
    # The text alone clears most lines, which saves a walk through their values.
    if isinstance(row, dict) and line.count("{") + line.count("[") <= MAX_DEPTH and not _SURROGATE_ESCAPE.search(line):
        return Record(origin, "line", number, row)
    return checked_record(origin, "line", number, row)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return f"not valid JSON at column {error.colno} ({cause}). Check the quotes, commas and brackets there."
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def _document_records(path: Path, field: str | None) -> Iterator[Record]:
    origin, values = str(path), list(_top_level_values(path))
    if field is not None:
        rows = [row for _, value in values for row in _rows_under(path, value, field)]
    elif len(values) == 1 and isinstance(values[0][1], list):
        rows = values[0][1]
    elif len(values) == 1 and (key := _wrapper_key(path, values[0][1])) is not None:
        rows = values[0][1][key]
    else:
        return (checked_record(origin, "line", line, value) for line, value in values)
    return (checked_record(origin, "row", number, row) for number, row in enumerate(rows, 1))


def _top_level_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value in the file, with the line that it starts on."""
    text = read_text(path)
    line, start, end = 1, 0, 0
    while visible := _VISIBLE.search(text, end):
        line += text.count("\n", start, visible.start())
        start = visible.start()
        try:
            value, end = _decode_at(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {getattr(error, 'lineno', line)}: {_explain(error)}") from None
        yield line, value


def _rows_under(path: Path, value: object, field: str) -> list[Any]:
    if isinstance(value, RowProblem):
        raise UserError(f"{path}: {value}")
    if not isinstance(value, dict):
        raise UserError(f"dataset.field is '{field}', but {path} does not hold an object. Remove dataset.field.")
    if field not in value:
        raise UserError(f"dataset.field: {path} has no key '{field}'. {suggest(field, value)}")
    if not isinstance(value[field], list):
        raise UserError(f"dataset.field: '{field}' in {path} is not a list of rows. Name the key that holds them.")
    return value[field]


def _wrapper_key(path: Path, value: object) -> str | None:
    """The key that holds the rows, or None if the value is a row itself."""
    if not isinstance(value, dict) or _has_key(value, _ROW_KEYS):
        return None
    keys = [key for key, rows in value.items() if isinstance(rows, list) and _holds_objects(rows)]
    if not keys or any(_has_key(value[key][0], _TURN_KEYS) for key in keys):
        return None
    if len(keys) > 1:
        raise UserError(
            f"{path} has lists under several keys: {', '.join(keys)}. Set dataset.field to the one that holds "
            "the rows or, if the whole object is one row, put it inside [ ]."
        )
    return keys[0]


def _holds_objects(values: list[Any]) -> bool:
    return any(isinstance(value, dict | RowProblem) for value in values)


def _has_key(value: object, keys: set[str]) -> bool:
    return isinstance(value, dict) and any(key.lower() in keys for key in value)
