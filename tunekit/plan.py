"""How a step is computed. A plan changes the cost of a step and never its result."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le

DEVICE = r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?"
Recompute = Literal["none", "product", "attention", "layer"]  # from the most memory to the least
KernelChoice = Literal["auto", "triton", "reference"]
DEGREES = ("replicate", "shard", "tensor", "pipeline")  # their product is the number of processes


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A value of None is chosen for the model and the device. configs/defaults.yaml describes each field."""

    microbatch_tokens: Annotated[int, Gt(0)] | None = None
    share_prefixes: bool = True
    recompute: Recompute | None = None
    kernels: KernelChoice = "auto"
    replicate: Annotated[int, Gt(0)] | None = None
    shard: Annotated[int, Gt(0)] | None = None
    shard_stage: Annotated[int, Ge(1), Le(3)] | None = None
    tensor: Annotated[int, Gt(0)] = 1
    pipeline: Annotated[int, Gt(0)] = 1
    offload: bool | None = None


def share_count(plan: Plan, processes: int) -> int:
    """The shares that a step's rows are dealt into. One process may describe a plan for more."""
    if processes == 1:
        return (plan.replicate or 1) * (plan.shard or 1)
    return max(1, processes // (plan.tensor * plan.pipeline))
