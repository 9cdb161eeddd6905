"""Lists the layouts that would fit a machine which is not at hand."""

from collections.abc import Iterable
from itertools import groupby

from rich.table import Table

from tunekit.autotune.space import LEVELS, Candidate, candidates
from tunekit.autotune.survey import Estimate, Estimator
from tunekit.config.search import Search
from tunekit.errors import UserError
from tunekit.parallel.mesh import USUAL_MACHINE
from tunekit.parallel.planning import HEADROOM
from tunekit.plan import DEGREES
from tunekit.terminal import console, gigabytes, note


def show_layouts(estimator: Estimator, search: Search, devices: int, limit: int) -> None:
    rows = estimator.trainer.data.global_batch_size
    per_machine = max(count for count in range(1, USUAL_MACHINE + 1) if devices % count == 0)
    groups = groupby(candidates(search, devices, per_machine, rows), lambda each: (each.layout, each.shard_stage))
    found = dict(filter(None, (_first_to_fit(estimator, group, HEADROOM * limit) for _, group in groups)))
    for reason in dict.fromkeys(estimator.refusals.values()):
        note(f"Left out: {reason}")
    if not found:
        raise UserError("The model allows none of the layouts. Allow more under autotune, or change the device count.")

    machine = f"{devices} x {gigabytes(limit)} ({estimator.trainer.engine.backend.device.type})"
    fitting = {each: estimate for each, estimate in found.items() if estimate.memory_bytes <= limit}
    if not fitting:
        least = gigabytes(min(estimate.memory_bytes for estimate in found.values()))
        console.print(f"No layout is estimated to fit {machine}. The leanest needs about {least} on each device.")
        return
    table = Table(*DEGREES, "stage", "recompute", "tokens", "estimate", box=None, pad_edge=False)
    for each, (tokens, memory) in fitting.items():
        table.add_row(*map(str, (*each.layout, each.shard_stage or "", each.recompute, tokens, gigabytes(memory))))
    console.print(f"Estimates for {machine} and global_batch_size={rows}. Nothing was run, and no speed is known.")
    console.print(table, soft_wrap=False)
    first, (tokens, _) = next(iter(fitting.items()))
    plan = {name: value for name, value in first._asdict().items() if value and name != "micro_batch_size"}
    overrides = " ".join(f"plan.{name}={value}" for name, value in (plan | {"microbatch_tokens": tokens}).items())
    console.print(f"As overrides, the first row is:\n  {overrides}")


def _first_to_fit(estimator: Estimator, group: Iterable[Candidate], limit: float) -> tuple[Candidate, Estimate] | None:
    """Of one layout's candidates, the one with the least recomputing and then the most rows; or else the leanest."""
    *others, leanest = sorted(group, key=lambda each: (LEVELS.index(each.recompute), -each.micro_batch_size))
    if (least := estimator.estimate(leanest)) is None:
        return None
    for each in others if least.memory_bytes <= limit else ():
        if (estimate := estimator.estimate(each)) and estimate.memory_bytes <= limit:
            return each, estimate
    return leanest, least
