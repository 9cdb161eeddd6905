"""Reads the manual: the blocks of any page, and the tables of the reference."""

import re
from typing import NamedTuple

from paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(<!-- not run -->\n)?( *)```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    runs: bool

    @property
    def file_name(self):
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.text)
        return named and named[1]


def blocks(page):
    return [
        Block(language or "sh", re.sub(f"(?m)^{indent}", "", text), not marker)
        for marker, indent, language, text in _BLOCK.findall(page.read_text("utf-8"))
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def reference_sections():
    """Each heading of the reference, with the rows under it as mappings from column to cell."""
    for section in re.split(r"(?m)^#+ ", prose(ROOT / "docs" / "reference.md"))[1:]:
        heading, *lines = section.splitlines()
        table = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines if line[:1] == "|"]
        yield heading, [dict(zip(table[0], row, strict=True)) for row in table[2:]]


def python_names():
    """The names in the reference's last table, each with its public members."""
    rows = dict(reference_sections())["Python"]
    return {name: spans(row["Members"]) for row in rows for name in spans(row["Name"])}
