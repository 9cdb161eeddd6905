"""How a step is computed. A plan changes the cost of a step and never its result."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt

DEVICE = r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?"
Recompute = Literal["none", "product", "attention", "layer"]  # from the most memory to the least


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A value of None is chosen for the model and the device. configs/defaults.yaml describes each field."""

    microbatch_tokens: Annotated[int, Gt(0)] | None = None
    share_prefixes: bool = True
    recompute: Recompute | None = None
    replicate: Annotated[int, Gt(0)] | None = None
