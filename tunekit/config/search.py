"""The settings under `autotune`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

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
    __pydantic_config__: ClassVar[Any] = {"use_attribute_docstrings": True}

    replicate: Any = "auto"
    """Divisors of the number of processes."""
    shard: Any = "auto"
    """Divisors of the number of processes."""
    shard_stage: Any = "auto"
    """1, 2 or 3; only 1 beside a pipeline."""
    tensor: Any = "auto"
    """Divisors of the processes on one machine."""
    pipeline: Any = "auto"
    """Divisors of the number of processes."""
    micro_batch_size: Any = "auto"
    """Rows in one pass. It becomes the `plan.microbatch_tokens` that so many of your rows fit nine times in ten."""
    recompute: Any = "auto"
    """`none`, `product`, `attention` or `layer`."""
    invalid_strategy: list[str] = field(default_factory=list)
    """[Patterns](autotune.md#patterns) to leave out, such as `stage3_mp*`."""
    schedule_prior: list[str] = field(default_factory=list)
    """Patterns to try first, in this order."""
    need_baseline: bool = False
    """Starts with the leanest plan, and then goes from large micro-batches to small. It takes more trials."""
    metric: str = "samples_per_second"
    """Or `tokens_per_second`, `peak_memory_bytes`, or the mean of a step's metric, such as `seconds` or one that your
    hook adds."""
    direction: Literal["maximize", "minimize"] | None = None
    """`maximize` or `minimize`. Null minimizes `seconds`, `loss` and `peak_memory_bytes`."""
    trial_steps: _Count = 3
    """Timed steps. Raise it where steps are short or the machine is busy."""
    task_limit: _Count = 100
    """Trials in all."""
    max_time_per_task: Any = "30m"
    """A trial that takes longer, loading included, is ended and has failed."""
    max_search_time: Any = None
    """No trial starts once the trials have taken this long."""
    memory_limit: ByteSize | None = None
    """For each device, or each process on a CPU: `24GB`, `80GiB`. Null is what is free."""
    run_best: bool = False
    """Goes on to train with the winner."""
    estimate_devices: Annotated[int, Gt(0), Le(2**16)] | None = None
    """Runs nothing, and [lists what would fit](autotune.md#planning-without-the-hardware) so many devices."""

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
