"""What tunekit prints. Markup is off, so that users' text stays text."""

import re

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(message: str) -> None:
    error_console.print(f"Note: {printable(message)}", style="cyan")


def warn(message: str) -> None:
    error_console.print(f"Warning: {printable(message)}", style="yellow")


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"
