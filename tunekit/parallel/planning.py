"""Fills in what a plan leaves open: the leanest values that fit and are nearly the fastest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from tunekit.batch import Example
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend
from tunekit.parallel.memory import activation_memory, available_memory, estimate_memory
from tunekit.parallel.microbatches import cut
from tunekit.plan import Plan, Recompute

_BUDGETS = [256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768]
_LEVELS: tuple[Recompute, ...] = get_args(Recompute)
_TOLERANCE = 1.05
_HEADROOM = 0.9
_PRICE_PER_BYTE = 0.05 / 1e9  # a gigabyte saved is worth 5% of the speed


@dataclass(frozen=True)
class Chosen:
    """A plan with nothing left open."""

    microbatch_tokens: int
    share_prefixes: bool
    recompute: Recompute
    replicate: int
    peak_memory_bytes: int  # estimated
    shard: int = 1
    shard_stage: int = 1
    tensor: int = 1
    pipeline: int = 1
    offload: bool = False

    def smaller(self, largest: int, shortest_possible: int, *, may_recompute: bool) -> "Chosen | None":
        """The next plan to try after a micro-batch of `largest` tokens ran out of memory."""
        if largest > shortest_possible and self.microbatch_tokens > 1:
            return replace(self, microbatch_tokens=max(min(largest, self.microbatch_tokens) // 2, 1))
        return replace(self, recompute="layer") if may_recompute and self.recompute != "layer" else None


def choose_plan(
    plan: Plan, model: Decoder, backend: Backend, steps: Sequence[Sequence[Example]], longest: int, state_bytes: float
) -> Chosen:
    """`steps` are shares of a few of the run's steps, and `longest` is the size of its largest example."""
    costs, fullest = {}, {}
    for budget in [plan.microbatch_tokens] if plan.microbatch_tokens else _BUDGETS:
        sizes = [each.tokens for step in steps for each in cut(step, budget, plan.share_prefixes)]
        costs[budget] = sum(sizes) + len(sizes) * (overhead_tokens(model, backend) + backend.multiple / 2)
        fullest[budget] = max(longest, min(budget, round(1.1 * max(sizes))))
        if backend.device.type == "cpu":  # whose memory other programs need too
            costs[budget] *= 1 + _PRICE_PER_BYTE * activation_memory(model, backend, fullest[budget], "none")
    enough = min(budget for budget, cost in costs.items() if cost <= _TOLERANCE * min(costs.values()))

    # A smaller micro-batch costs less time than recomputing does, so it is tried first.
    available = available_memory(backend.device)
    for level in [plan.recompute] if plan.recompute else _LEVELS:
        for budget in sorted((budget for budget in costs if budget <= enough), reverse=True):
            peak = estimate_memory(model, backend, fullest[budget], level, state_bytes)
            chosen = Chosen(budget, plan.share_prefixes, level, plan.replicate or 1, peak)
            if available is None or chosen.peak_memory_bytes <= _HEADROOM * available:
                return chosen
    return chosen


def overhead_tokens(model: Decoder, backend: Backend) -> float:
    """The fixed cost of a micro-batch, in tokens."""
    if backend.device.type == "cpu":
        return 32  # reading the weights; measured
    # Launching a layer's kernels takes about a millisecond, in which a GPU does about 1e11 operations.
    per_token = 4 * sum(each.numel() for each in model.parameters())
    return max(32, model.spec.layers * 1e11 / per_token)
