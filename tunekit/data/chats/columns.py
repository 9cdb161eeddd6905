"""Gives a row's columns their standard names, in any letter case and through `column_map`."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, Literal

from annotated_types import MinLen

from tunekit.data.chats.messages import as_text
from tunekit.errors import UserError, suggest

Column = Literal[
    "messages", "prompt", "completion", "instruction", "input", "output", "system", "history", "tools", "text"
]
Mapped = str | Annotated[list[str], MinLen(1)]
ColumnMap = Mapping[Any, Mapped]
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def read_columns(row: Mapping[str, Any], column_map: ColumnMap, known: Collection[str]) -> dict[str, Any]:
    """The row's `known` columns. One that the map uses no longer counts under its own name."""
    used: set[str] = set(column_map)

    def take(name: str, target: str) -> Any:
        used.add(_folded(name))
        return cell(row, name, f"dataset.column_map.{target}")

    columns: dict[str, Any] = {
        target: mapped(row, _chosen(row, source), partial(take, target=target)) for target, source in column_map.items()
    }
    for key, value in row.items():
        if (name := _folded(key)) in known and name not in used:
            if name in columns:
                raise UserError(f"two columns are named '{name}' but for letter case. Pick one in dataset.column_map.")
            columns[name] = _without_nan(value)
    return columns


def mapped(row: Mapping[str, Any], source: str, take: Callable[[str], Any]) -> Any:
    """`source` names a column, or is a text with columns in braces. `take` reads a column."""
    if source in row or not _PLACEHOLDER.search(source):
        return take(source)
    return _PLACEHOLDER.sub(lambda match: as_text(take(match[1])) if match[1] else match[0][0], source)


def _chosen(row: Mapping[str, Any], sources: Mapped) -> str:
    """Of a list, the first whose columns are filled, leaving aside those that the last one needs too."""
    if isinstance(sources, str):
        return sources
    filled = {_folded(key) for key, value in row.items() if _without_nan(value) not in (None, "")}
    return next(each for each in sources if _names(each) <= filled | _names(sources[-1]))


def _names(source: str) -> set[str]:
    return {_folded(name) for name in _PLACEHOLDER.findall(source) or [source] if name}


def cell(row: Mapping[str, Any], name: str, setting: str) -> Any:
    """The value of the column that `setting` names."""
    key = name if name in row else next((key for key in row if _folded(key) == _folded(name)), None)
    if key is None:
        raise UserError(f"{setting} names the column '{name}', which the row lacks. {suggest(name, row)}")
    return _without_nan(row[key])


def _folded(name: str) -> str:
    return name.strip().lower()


def _without_nan(value: Any) -> Any:
    """pandas writes an empty cell as NaN."""
    return None if isinstance(value, float) and math.isnan(value) else value
