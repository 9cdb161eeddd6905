"""The `split` syntax of the datasets library, for local files: train, train[10:20], train[:95%]."""

import re
from dataclasses import dataclass

from tunekit.errors import UserError

_SYNTAX = re.compile(r"([\w.-]+)(?:\[(-?\d+(?:_\d+)*%?)?:(-?\d+(?:_\d+)*%?)?\])?")


@dataclass(frozen=True)
class Split:
    name: str
    start: str
    stop: str

    @classmethod
    def parse(cls, text: str) -> "Split":
        if not (match := _SYNTAX.fullmatch(text.replace(" ", ""))):
            raise UserError(f"dataset.split is '{text}'. Write it like train, train[10:20] or train[:95%].")
        return cls(*match.groups(""))

    @property
    def is_sliced(self) -> bool:
        return bool(self.start or self.stop)

    def bounds(self, total: int) -> tuple[int, int]:
        # As in datasets, one percent sign covers both ends: [10:20%] is [10%:20%].
        in_percent = "%" in self.start + self.stop

        def row(bound: str) -> int:
            return round(int(bound.rstrip("%")) * total / 100) if in_percent else int(bound)

        rows = range(total)[row(self.start) if self.start else None : row(self.stop) if self.stop else None]
        if not rows:
            raise UserError(
                f"dataset.split: {self.name}[{self.start}:{self.stop}] selects none of the {total} rows. Widen it."
            )
        return rows.start, rows.stop
