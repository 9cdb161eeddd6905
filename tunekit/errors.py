"""The exception for mistakes that the user can fix, and that of a run which leaves to be resumed."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A fault in a config, a file or a command. The message names the cause and the fix."""


class Missing(UserError):
    """A file or a download that a run needs is not at hand."""


class Taken(UserError):
    """Another run has the folder, or had it."""


class Suspended(SystemExit):
    """Every process of the run raises it, after the same step."""


def suggest(name: object, valid: Iterable[str], otherwise: str = "") -> str:
    """A sentence that points from a misspelt name to the nearest valid one. `otherwise` stands for a long list."""
    options = sorted(map(str, valid))
    lowered = {option.lower(): option for option in reversed(options)}  # AdamW before adamw
    if close := difflib.get_close_matches(str(name).lower(), lowered, n=1, cutoff=0.6):
        return f"Did you mean '{lowered[close[0]]}'?"
    if (initials := "".join(word[:1] for word in str(name).lower().split("_"))) in lowered:  # learning_rate, lr
        return f"Did you mean '{lowered[initials]}'?"
    return otherwise or (f"Choose from: {', '.join(options)}." if options else "There is nothing to choose from.")
