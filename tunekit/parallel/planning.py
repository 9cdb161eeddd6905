"""Fills in what a plan leaves open: the leanest values that fit and are nearly the fastest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch

from tunekit.batch import Example
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import Backend
from tunekit.parallel.layouts import Layout
from tunekit.parallel.memory import activation_memory, available_memory, fixed_memory
from tunekit.parallel.microbatches import cut
from tunekit.plan import Plan, Recompute

_BUDGETS = [256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768]
_SLOWDOWN: dict[Recompute, float] = {"none": 1, "product": 1.1, "attention": 1.2, "layer": 1.5}
_FAR = 4  # times the cost of sending weights within a machine
_TOLERANCE = 1.05
HEADROOM = 0.9
_PRICE_PER_BYTE = 0.05 / 1e9  # a gigabyte saved is worth 5% of the speed


@dataclass(frozen=True)
class Chosen(Layout):
    """A plan with nothing left open."""

    microbatch_tokens: int
    share_prefixes: bool
    recompute: Recompute
    peak_memory_bytes: int  # estimated

    def smaller(self, largest: int, shortest_possible: int, *, may_recompute: bool) -> "Chosen | None":
        """The next plan to try after a micro-batch of `largest` tokens ran out of memory."""
        if largest > shortest_possible and self.microbatch_tokens > 1:
            return replace(self, microbatch_tokens=max(min(largest, self.microbatch_tokens) // 2, 1))
        return replace(self, recompute="layer") if may_recompute and self.recompute != "layer" else None


def choose_plan(
    plan: Plan,
    layouts: Sequence[Layout],
    model: Decoder,
    backend: Backend,
    steps: Sequence[Sequence[Example]],
    longest: int,
    state_bytes: float,
    available: int | None,
    frozen: Sequence[Decoder] = (),
) -> Chosen:
    """The fastest that fits, or else the smallest.

    `steps` are shares of a few of the run's steps, and `longest` is the size of its largest example. The
    `frozen` models are held too.
    """
    # The longest example sets the peak anyway, and a GPU gains nothing from micro-batches much smaller than that.
    least = 0 if backend.device.type == "cpu" else min(longest / 1.5, _BUDGETS[-1])
    budgets = [plan.microbatch_tokens] if plan.microbatch_tokens else [each for each in _BUDGETS if each >= least]
    cuts = {
        each: [[part.tokens for part in cut(step, each, plan.share_prefixes)] for step in steps] for each in budgets
    }
    fullest = {each: max(longest, min(each, round(1.1 * max(map(max, cuts[each]))))) for each in budgets}
    options: list[tuple[float, Chosen]] = []
    for number, layout in enumerate(layouts):
        held = fixed_memory([model, *frozen], backend, layout, state_bytes)
        if held.host > (available_memory(torch.device("cpu")) or 0) and plan.offload is None:
            continue
        overhead = overhead_tokens(model, backend, layout) + backend.multiple / 2
        costs = {each: sum(_cost(sizes, overhead, layout.pipeline) for sizes in cuts[each]) for each in budgets}
        for each in budgets if backend.device.type == "cpu" else []:  # whose memory other programs need too
            costs[each] *= 1 + _PRICE_PER_BYTE * activation_memory(model, backend, fullest[each], "none", layout)
        enough = min(each for each in budgets if costs[each] <= _TOLERANCE * min(costs.values()))
        for level, budget in product([plan.recompute] if plan.recompute else _SLOWDOWN, budgets):
            if budget <= enough:
                most = max(map(len, cuts[budget]))
                peak = held.device + activation_memory(model, backend, fullest[budget], level, layout, most)
                chosen = Chosen(budget, plan.share_prefixes, level, int(peak), **vars(layout))
                options.append((costs[budget] * _SLOWDOWN[level] * _TOLERANCE**number, chosen))
    fitting = [each for each in options if available is None or each[1].peak_memory_bytes <= HEADROOM * available]
    if not fitting:
        return min((chosen for _, chosen in options), key=lambda chosen: chosen.peak_memory_bytes)
    return min(fitting, key=lambda each: (each[1].offload, each[0]))[1]


def overhead_tokens(model: Decoder, backend: Backend, layout: Layout) -> float:
    """The fixed cost of a micro-batch, in tokens."""
    size = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    sent = layout.sharded * {1: 0, 2: trained / size / 2, 3: 1}[layout.shard_stage]
    sent *= _FAR if layout.offload or layout.shards_across_machines else 1
    if backend.device.type == "cpu":
        # Reading the weights, as measured: where products are faster, it counts for more. And sending them.
        return (80 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32) + 100 * sent
    # Launching a layer's kernels takes about a millisecond, in which a GPU does about 1e11 operations.
    return max(32, model.spec.layers * 1e11 * layout.tensor / (4 * size)) + 1000 * sent


def _cost(sizes: Sequence[int], overhead: float, stages: int) -> float:
    """Of a share cut into `sizes`. A pipeline stands partly idle while it fills and drains."""
    return sum(sizes) + len(sizes) * overhead + (stages - 1) * (max(sizes) + overhead)
