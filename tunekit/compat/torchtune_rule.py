"""A row of the tables that translate torchtune's components."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Node = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    """How one torchtune component becomes a native one. Arguments that no field names keep their names."""

    component: str | None
    renamed: Mapping[str, str] = field(default_factory=dict)
    inert: Mapping[str, str] = field(default_factory=dict)  # argument: why it has no effect
    rest_inert: str | None = None  # why no other argument has an effect
    off_only: tuple[str, ...] = ()  # supported only while false or null
    added: Mapping[str, Any] = field(default_factory=dict)
    finish: Callable[[Node, Node], None] | None = None  # given the native node and the whole torchtune config
    remark: str | None = None
