"""Calls hooks, which are any objects with some of these methods."""

from collections.abc import Iterable
from typing import Any

from tunekit import world
from tunekit.errors import UserError

EVENTS = ("check", "on_start", "on_step", "on_end", "close")


def as_hooks(hooks: Iterable[Any]) -> list[Any]:
    """The hooks that this rank calls, without the Nones of those that are switched off."""
    listed = [hook for hook in hooks if hook is not None]
    for hook in listed:
        if not any(hasattr(hook, event) for event in EVENTS):
            raise UserError(f"{type(hook).__name__} is not a hook: it has none of the methods {', '.join(EVENTS)}.")
    return [hook for hook in listed if world.is_leader() or not getattr(hook, "leader_only", False)]


def call(hooks: Iterable[Any], event: str, *args: Any) -> list[Any]:
    return [method(*args) for hook in hooks if (method := getattr(hook, event, None))]
