"""The settings under `autotune`. configs/defaults.yaml describes each, and holds its default."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le
from pydantic import ByteSize

from tunekit.config.node import Config
from tunekit.config.registry import check_arguments, check_type
from tunekit.errors import UserError
from tunekit.plan import DEGREES, Recompute

_Count = Annotated[int, Gt(0)]
_DIMENSIONS: dict[str, Any] = {
    **dict.fromkeys((*DEGREES, "micro_batch_size"), _Count),
    "shard_stage": Annotated[int, Ge(1), Le(3)],
    "recompute": Recompute,
}
_TERM = re.compile(r"(dp|mp|pp|vpp|sharding|stage|mbs)([1-9]\d*|\*)|(recompute)([01*])|(granularity)([012*])")
_MINIMIZED = ("seconds", "loss", "peak_memory_bytes")


@dataclass(frozen=True, kw_only=True)
class Search:
    # Each is "auto", a list, or a mapping with `min` or `max`.
    replicate: Any
    shard: Any
    shard_stage: Any
    tensor: Any
    pipeline: Any
    micro_batch_size: Any
    recompute: Any

    invalid_strategy: list[str]
    schedule_prior: list[str]
    need_baseline: bool
    metric: str
    direction: Literal["maximize", "minimize"] | None
    trial_steps: _Count
    task_limit: _Count
    max_time_per_task: Any
    max_search_time: Any
    memory_limit: ByteSize | None
    run_best: bool
    estimate_devices: Annotated[int, Gt(0), Le(2**16)] | None

    def allows(self, dimension: str, value: Any) -> bool:
        wanted = getattr(self, dimension)
        if isinstance(wanted, dict):
            return bool(wanted.get("min", value) <= value <= wanted.get("max", value))
        return wanted == "auto" or value in wanted

    @property
    def maximizes(self) -> bool:
        return self.direction == "maximize" if self.direction else self.metric not in _MINIMIZED


def check_search(values: dict[str, Any]) -> dict[str, Any]:
    checked = check_arguments(Search, Config(values, "autotune"))
    checked |= {name: _dimension(values[name], kind, f"autotune.{name}") for name, kind in _DIMENSIONS.items()}
    for key in ("invalid_strategy", "schedule_prior"):
        for pattern in checked[key]:
            terms(pattern, f"autotune.{key}")
    if (limit := checked["memory_limit"]) is not None:
        if limit < 1e6:
            raise UserError(f"autotune.memory_limit is only {int(limit)} bytes. Give it a unit, as in 24GB or 80GiB.")
        checked["memory_limit"] = int(limit)
    return checked


def terms(pattern: str, path: str = "") -> list[tuple[str, str]]:
    """The names in a pattern such as `stage3_mp*`, each with its number or star."""
    found = []
    for term in pattern.split("_"):
        if not (match := _TERM.fullmatch(term)):
            raise UserError(
                f"{path}: '{term}' in '{pattern}' is not a term. Write dp, mp, pp, sharding, stage or mbs with a "
                "number or *, recompute with 0 or 1, or granularity with 0, 1 or 2. Join them as in stage3_mp*."
            )
        name, value = filter(None, match.groups())
        found.append((name, value))
    return found


def _dimension(value: Any, kind: Any, path: str) -> Any:
    if value == "auto":
        return value
    if value in (None, [], {}):
        raise UserError(f"{path} leaves nothing to try. Write auto, a value or a list of values.")
    if isinstance(value, str) and not value.isdecimal() and kind is not Recompute:
        raise UserError(f"{path} cannot be {value!r}. Write auto, a number, or a list such as [1, 2].")
    if isinstance(value, Mapping) and kind is not Recompute:
        return check_type(value, dict[Literal["min", "max"], kind], path)
    return [check_type(each, kind, path) for each in (value if isinstance(value, list) else [value])]
