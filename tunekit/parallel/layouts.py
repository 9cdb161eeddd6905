"""The ways to spread a model over processes, and which of them a plan and a model allow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch

from tunekit import world
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.models.spec import ModelSpec
from tunekit.plan import DEGREES, Plan, share_count

USUAL_MACHINE = 8  # devices


@dataclass(frozen=True, kw_only=True)
class Layout:
    replicate: int = 1
    shard: int = 1
    shard_stage: int = 1
    tensor: int = 1
    pipeline: int = 1
    offload: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Layout":
        return Layout(**{each.name: values[each.name] for each in fields(Layout) if each.name in values})

    @property
    def shares(self) -> int:
        return self.replicate * self.shard

    @property
    def sharded(self) -> bool:
        """FSDP2 manages the weights. It does the offloading too, even for one process."""
        return self.shard > 1 or self.offload

    @property
    def split(self) -> bool:
        """No process can compute with the model, or save it, on its own."""
        return self.sharded or self.tensor > 1 or self.pipeline > 1

    @property
    def shards_across_machines(self) -> bool:
        return self.shard * self.tensor > _machine_size()


def check_processes(plan: Plan, processes: int) -> None:
    given = {name: degree for name in DEGREES if (degree := getattr(plan, name)) and degree > 1}
    needed, is_open = math.prod(given.values()), None in (plan.replicate, plan.shard)
    if processes % needed or (processes > needed and not is_open):
        keys = " x ".join(f"plan.{name}={getattr(plan, name)}" for name in given or ("replicate", "shard"))
        raise UserError(
            f"{keys}, but the run has {processes} process{'es' * (processes > 1)}. Put --nproc-per-node "
            f"{needed} before the recipe, or change the plan: '~plan' removes all of it."
        )


def allowed_layouts(
    plan: Plan, model: Decoder, processes: int, *, elementwise: bool, may_offload: bool, frozen: Sequence[Decoder] = ()
) -> list[Layout]:
    """From the least communication to the most. `elementwise` says that the optimizer may be given pieces."""
    shares = share_count(plan, processes)
    if plan.shard or plan.replicate:
        degrees = [plan.shard or shares // (plan.replicate or 1)]
    else:  # a machine's own devices talk fastest, and fewer than those save nothing
        near = math.gcd(shares, max(1, _machine_size() // plan.tensor))
        degrees = sorted({1, *(each for each in range(near, shares + 1, near) if shares % each == 0)})
        degrees = degrees[bool(plan.shard_stage and shares > 1) :]  # a stage asks for sharding
    layouts = [
        Layout(
            replicate=shares // shard,
            shard=shard,
            shard_stage=stage,
            tensor=plan.tensor,
            pipeline=plan.pipeline,
            offload=offload,
        )
        for offload in ([False, True][: 1 + may_offload] if plan.offload is None else [plan.offload])
        for shard in degrees
        for stage in ([plan.shard_stage] if plan.shard_stage else (1, 2, 3) if shard > 1 or offload else (1,))
    ]
    reasons = [_obstacle(layout, model, elementwise) for layout in layouts]
    for other in frozen:
        theirs = (_obstacle(layout, other, elementwise) for layout in layouts)
        reasons = [own or (its and f"For the frozen model, {its}") for own, its in zip(reasons, theirs, strict=True)]
    if all(reasons):
        raise UserError(str(reasons[0]))
    return [layout for layout, reason in zip(layouts, reasons, strict=True) if not reason]


def stages(spec: ModelSpec, count: int) -> list[range]:
    """The layers of each pipeline stage. The last has fewer, since it computes the head too."""
    layer = 3 * spec.mlp_width + 2 * (spec.heads + spec.kv_heads) * spec.head_size
    work = spec.layers + spec.vocab_size / layer / 2  # only targets reach the head
    last = max(1, spec.layers - max(count - 1, round(work * (count - 1) / count)))
    bounds = [(spec.layers - last) * number // max(1, count - 1) for number in range(count)]
    return [range(start, stop) for start, stop in pairwise([*bounds, spec.layers])]


def _obstacle(layout: Layout, model: Decoder, elementwise: bool) -> str | None:
    spec = model.spec
    if layout.tensor > 1 and spec.recurrence:
        return "plan.tensor cannot split Qwen3.5's recurrent layers. Use plan.shard or plan.pipeline."
    if (most := math.gcd(spec.kv_heads, spec.mlp_width)) % layout.tensor:
        choices = ", ".join(str(each) for each in range(1, most + 1) if most % each == 0)
        return (
            f"plan.tensor={layout.tensor} must divide the model's {spec.kv_heads} key-value heads and its MLP width of "
            f"{spec.mlp_width}. Choose from {choices}, and use plan.shard for the other devices."
        )
    if layout.pipeline > spec.layers:
        return f"plan.pipeline={layout.pipeline}, but the model has only {spec.layers} layers. Lower it."
    if layout.tensor > 1 and spec.qk_norm_spans_heads:
        return "plan.tensor cannot split heads that share one q/k norm. Use plan.shard or plan.pipeline."
    if layout.tensor > 1 and model.quantised:
        return "plan.tensor cannot split NF4 weights. Use plan.shard or plan.pipeline with model.quantize_base=true."
    if layout.sharded and layout.shard_stage == 3 and model.quantised and torch.__version__ < "2.12":
        return "Sharding NF4 weights needs torch 2.12 or later. Upgrade torch, or use plan.pipeline."
    if layout.shard * layout.tensor > 1 and not elementwise:
        return (
            "This optimizer's update depends on a weight as a whole, and plan.shard and plan.tensor give it pieces. "
            "Use plan.replicate or plan.pipeline, or an optimizer such as AdamW."
        )
    trained = [name for name, each in model.named_parameters() if each.requires_grad] if layout.pipeline > 1 else []
    for layers in stages(spec, layout.pipeline) if trained else []:
        if not any(model.reads(name, layers) for name in trained):
            return f"A stage of plan.pipeline={layout.pipeline} would have nothing to train. Use plan.shard instead."
    return None


def _machine_size() -> int:
    return world.local_size() if world.size() > 1 else USUAL_MACHINE
