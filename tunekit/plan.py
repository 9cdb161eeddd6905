"""How a step is computed. A plan changes the cost of a step and never its result."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Gt, Le

DEVICE = r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?"
Recompute = Literal["none", "product", "attention", "layer"]  # from the most memory to the least
KernelChoice = Literal["auto", "triton", "reference"]
DEGREES = ("replicate", "shard", "tensor", "pipeline")  # their product is the number of processes


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The keys under `plan`. A value of None is chosen for the model and the device."""

    __pydantic_config__: ClassVar[Any] = {"use_attribute_docstrings": True}

    microbatch_tokens: Annotated[int, Gt(0)] | None = None
    """Tokens in one forward and backward pass."""
    share_prefixes: bool = True
    """Computes once the tokens that a step's rows begin with in common."""
    recompute: Recompute | None = None
    """Activation checkpointing. The backward pass computes again `none`, `product`, `attention` or `layer`."""
    kernels: KernelChoice = "auto"
    """`auto` takes the fastest [kernels](kernels.md) that pass their check, `triton` insists on Triton's, and
    `reference` takes plain torch."""
    replicate: Annotated[int, Gt(0)] | None = None
    """Copies of the model, each with its own rows. See [Layouts](distributed.md#layouts)."""
    shard: Annotated[int, Gt(0)] | None = None
    """Processes with their own rows that hold one copy between them."""
    shard_stage: Annotated[int, Ge(1), Le(3)] | None = None
    """What they split: 1 the optimizer's state, 2 the gradients too, 3 the weights too."""
    tensor: Annotated[int, Gt(0)] = 1
    """Processes that split each layer's heads and MLP."""
    pipeline: Annotated[int, Gt(0)] = 1
    """Processes that each hold a run of layers."""
    offload: bool | None = None
    """Keeps what the stage splits in the host's memory. Null does so if nothing else fits."""


def data_parallel_size(plan: Plan, processes: int) -> int:
    """The number of shares that a step's rows are dealt into. One process may describe a plan for more."""
    if processes == 1:
        return (plan.replicate or 1) * (plan.shard or 1)
    return max(1, processes // (plan.tensor * plan.pipeline))
