"""Reads CSV and TSV as spreadsheets and people save them. Cells stay text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from statistics import mode

from tunekit.data.sources.record import MAX_ROW_CHARS, Record, checked_record
from tunekit.errors import UserError
from tunekit.text import open_text

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1000
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)  # Excel's way to name the delimiter
_QUOTING = 'Put quotes around a cell that holds the delimiter, a quote or a line break, and write " in it as "".'


def read_csv_file(path: Path, delimiter: str | None) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path) as file:
        head = list(islice(file, _SAMPLE_LINES))
        if head and (declared := _SEP_LINE.fullmatch(head[0])):
            head[0], delimiter = "\n", delimiter or declared[1]
        delimiter = delimiter or _find_delimiter(path, head)
        start = _header_index(_sample(head, delimiter))
        spaced = _is_spaced(_sample(head, delimiter, spaced=False)[start:])
        rows = islice(_numbered_rows(path, chain(head, file), delimiter, spaced), start, None)
        filled_rows = ((line, cells) for line, cells in rows if _width(cells))
        if header := next(filled_rows, None):
            names = _column_names(path, *header)
            for line, cells in filled_rows:
                yield _record(str(path), line, names, cells)


def _numbered_rows(path: Path, lines: Iterator[str], delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        # Nothing tells where the next row starts, so this row cannot just be skipped.
        cause = "a quote is not closed, or text follows the closing quote"
        if "field limit" in str(error):
            cause = f"a quote is not closed, or a cell is larger than the limit of {MAX_ROW_CHARS:,} characters"
        raise UserError(f"{path}, line {line}: {cause}. {_QUOTING}") from None


def _sample(head: list[str], delimiter: str, spaced: bool = True) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the real pass reports it, with the line
        rows.extend(csv.reader(head, delimiter=delimiter, skipinitialspace=spaced))
    return rows


def _is_spaced(table: list[list[str]]) -> bool:
    """Whether the file is typed as `a, b`, so that the space belongs to the delimiter and not to the cell."""
    header_and_first_row = islice(filter(_width, table), 2)
    return all(any(cell.startswith(" ") for cell in cells[1:]) for cells in header_and_first_row)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _header_index(rows: list[list[str]]) -> int:
    """Where the table starts. A title has one cell, or is narrower than the table and set off by a blank row."""
    usual_width = mode([_width(cells) for cells in rows if _width(cells)][::-1] or [0])
    for index, (cells, after) in enumerate(zip(rows, [*rows[1:], []], strict=False)):
        filled = [cell.strip().lower() for cell in cells if cell.strip()]
        is_title = _width(cells) < usual_width and (len(filled) == 1 or not _width(after))
        # Unquoted commas in a one-column file must not turn its header into a title.
        if filled == ["text"] or (filled and not is_title):
            return index
    return 0


def _find_delimiter(path: Path, head: list[str]) -> str:
    """The delimiter that gives a header of several columns and the most rows to match it."""
    scores: dict[str, int] = {}
    for delimiter in _DELIMITERS:
        rows = _sample(head, delimiter)
        table = [cells for cells in rows[_header_index(rows) :] if _width(cells)]
        if table and len(table[0]) > 1:
            scores[delimiter] = sum(_fits(cells, _width(table[0])) for cells in table)
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise UserError(
            f"The columns of {path} could be split at {' or '.join(map(repr, best))}. Set dataset.delimiter."
        )
    return best[0] if best else "\t" if path.suffix.lower() == ".tsv" else ","


def _fits(cells: list[str], columns: int) -> bool:
    return _width(cells) <= columns <= len(cells)


def _column_names(path: Path, line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells[: _width(cells)]]
    [(name, count)] = Counter(filter(None, names)).most_common(1)
    if count > 1:
        raise UserError(f"{path}, line {line}: the header has {count} columns named {name!r}. Give each its own name.")
    return names


def _record(origin: str, line: int, names: list[str], cells: list[str]) -> Record:
    if not _fits(cells, len(names)):
        problem = f"the header has {len(names)} column(s), but this row has {len(cells)}. {_QUOTING}"
        return Record(origin, "line", line, {}, problem)
    if cells[: len(names)] == names:
        return Record(origin, "line", line, {}, "the row repeats the header. Remove it.")
    # A column without a name is a spreadsheet's spacer or pandas' index.
    return checked_record(origin, "line", line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
