"""What the trainer calls around its steps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tunekit import world
from tunekit.errors import UserError

if TYPE_CHECKING:
    from tunekit.training.trainer import Trainer

Metrics = dict[str, Any]


class Hook:
    """Define the methods that you need. A hook need not inherit from this class.

    One that has `state_dict()` and `load_state_dict(state)` is saved in checkpoints, and restored before `on_start`.
    """

    leader_only = False  # of several processes, only the first calls it

    def check(self, trainer: Trainer) -> None:
        """Before the weights load. Raise `UserError` to refuse the run."""

    def on_start(self, trainer: Trainer) -> None:
        """The model is loaded and the run's folder exists."""

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        """After each update. Later hooks, and so the logs, see what is added to `metrics`."""

    def on_end(self, trainer: Trainer) -> None:
        """After the last step, unless the run failed."""

    def close(self) -> None:
        """Always, at the very end."""


EVENTS = [name for name in vars(Hook) if callable(getattr(Hook, name)) and not name.startswith("_")]


def as_hooks(hooks: Iterable[Any]) -> list[Any]:
    """The hooks, without the Nones of those that are switched off, and without those that are another process's."""
    listed = [hook for hook in hooks if hook is not None]
    for hook in listed:
        if not any(hasattr(hook, event) for event in EVENTS):
            raise UserError(f"{type(hook).__name__} is not a hook: it has none of the methods {', '.join(EVENTS)}.")
    return [hook for hook in listed if world.is_leader() or not getattr(hook, "leader_only", False)]


def call(hooks: Iterable[Any], event: str, *args: Any) -> None:
    for hook in hooks:
        if method := getattr(hook, event, None):
            method(*args)
