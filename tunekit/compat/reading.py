"""Reads another system's file so that no setting is passed over: each is used, said to have no effect, or refused."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunekit.config.files import read_yaml
from tunekit.config.node import join
from tunekit.config.registry import check_type
from tunekit.errors import UserError
from tunekit.recorded import escaped
from tunekit.text import read_json

REQUIRED: Any = object()


def read_settings(path: Path) -> dict[str, Any]:
    return read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)


@dataclass
class Ledger:
    """What became of the settings that were not simply carried over."""

    notes: list[str] = field(default_factory=list)
    inert: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    sections: list["Section"] = field(default_factory=list)

    def close(self) -> list[str]:
        """The notes for the user. Everything that is refused or was never read is named in one error."""
        unread = [each.unknown(key) for each in self.sections for key in each.unread]
        if faults := list(dict.fromkeys(self.refused + unread)):
            raise UserError("Remove or change these settings, and import it again:\n  " + "\n  ".join(faults))
        inert = ", ".join(dict.fromkeys(self.inert))
        return self.notes + ([f"These settings have no effect: {inert}."] if inert else [])


class Section:
    """One mapping of the file. A null counts as absent, and text comes back safe from `${...}`."""

    def __init__(self, values: Any, path: str, ledger: Ledger) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{path} must be an object of settings, not {values!r}.")
        self.path, self.ledger = path, ledger
        self.unread = {key: value for key, value in values.items() if value is not None}
        self._known: set[str] = set()
        ledger.sections.append(self)

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        self._known.add(key)
        if key not in self.unread:
            if default is REQUIRED:
                raise UserError(f"{join(self.path, key)} is missing.")
            return default
        try:
            return escaped(check_type(self.unread.pop(key), kind, join(self.path, key)))
        except UserError as error:
            if default is REQUIRED:
                raise
            self.ledger.refused.append(str(error))
            return default

    def verbatim(self, key: str, default: Any = None) -> Any:
        """Unchecked, and with any `${...}` left to be resolved when the config runs."""
        self._known.add(key)
        if default is REQUIRED and key not in self.unread:
            raise UserError(f"{join(self.path, key)} is missing.")
        return self.unread.pop(key, default)

    def section(self, key: str) -> "Section":
        self._known.add(key)
        return Section(self.unread.pop(key, {}), join(self.path, key), self.ledger)

    def choose(self, key: str, table: Mapping[Any, Any], default: Any) -> Any:
        """The table's entry for the value, in any letter case."""
        self._known.add(key)
        value = self.unread.pop(key, default)
        for option, result in table.items():
            if str(option).lower() == str(value).lower():
                return result
        self.refuse(key, f"is {value!r}, but tunekit supports only {', '.join(map(str, table))}")
        return next(iter(table.values()))

    def only(self, key: str, *supported: Any) -> None:
        """The first of the supported values is the default."""
        self.choose(key, dict.fromkeys(supported), supported[0])

    def ignore(self, why: str, *keys: str) -> None:
        if given := [join(self.path, key) for key in keys if key in self.unread]:
            self.ledger.inert.append(f"{', '.join(given)} ({why})")
        self.unread = {key: value for key, value in self.unread.items() if key not in keys}

    def unknown(self, key: str) -> str:
        close = difflib.get_close_matches(str(key), self._known, 1, 0.75)
        return f"{join(self.path, key)} is not supported" + (f". Did you mean '{close[0]}'?" if close else "")

    def refuse(self, key: str, why: str) -> None:
        self.ledger.refused.append(f"{join(self.path, key)} {why}")
