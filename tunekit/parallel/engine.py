"""Runs this process's share of a step forward and backward, and sums the result with the other processes'."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit import world
from tunekit.adapters.swap import adapters, adapters_fixed, adapters_off
from tunekit.batch import Batch, Example, build_batch, tree_size
from tunekit.cards import Card
from tunekit.checkpoint import HFCheckpointer
from tunekit.data import Loader
from tunekit.errors import UserError
from tunekit.losses import Objective
from tunekit.models.decoder import Decoder
from tunekit.modules.head import Score, scoring_like
from tunekit.modules.mixing import Mixing, tree_mixing
from tunekit.ops.backend import Backend, absence, choose_backend, dtype_name, is_out_of_memory
from tunekit.parallel.device_memory import available_memory, release_freed_memory, reuse_freed_memory
from tunekit.parallel.kernels import with_kernels
from tunekit.parallel.layouts import Layout, allowed_layouts, check_processes
from tunekit.parallel.loading import load_placed
from tunekit.parallel.loss_scale import LossScale
from tunekit.parallel.memory import ADAM_STATE
from tunekit.parallel.microbatches import cut, cut_in_step
from tunekit.parallel.placement import Placement
from tunekit.parallel.planning import Chosen, choose_plan
from tunekit.parallel.reference import Reference, frozen_pass, starting_model
from tunekit.parallel.replicas import connect, deal, on_own_device
from tunekit.plan import Plan, Recompute, share_count
from tunekit.terminal import note, warn

_SAMPLED_STEPS = 4
Prepared = tuple[Batch, Batch]  # a micro-batch on the device, and on the CPU


class Step(NamedTuple):
    sums: dict[str, float]
    grad_norm: float
    norm_on_device: Tensor
    computed_tokens: int


class Engine:
    """`enable_activation_checkpointing` sets the plan's `recompute` where that is left open.

    `reference` is the model that the objective compares with, if that is not the one that the run starts from.
    """

    chosen: Chosen

    def __init__(
        self,
        model: Decoder,
        plan: Plan | None = None,
        *,
        reference: Reference | None = None,
        device: str = "auto",
        dtype: str = "auto",
        compile: bool = False,
        enable_activation_checkpointing: bool | None = None,
        enable_activation_offloading: bool = False,
    ) -> None:
        self.model, self.reference = model, reference
        self._ahead: tuple[tuple[object, ...], list[Prepared]] | None = None
        self._asked: dict[str, Any] = {
            "device": device,
            "dtype": dtype,
            "compile": compile,
            "offload": enable_activation_offloading,
        }
        self.backend, self._has_kernels = on_own_device(choose_backend(**self._asked)), False
        self.plan = plan or Plan()
        self._may_share = self.plan.share_prefixes  # as asked, whatever dropout makes of it
        self.placement = Placement(model, Layout(), self.backend)  # until the model loads
        self.available_memory: int | None = None  # to plan for, in place of the device's
        self.loss_scale = LossScale()
        if self.plan.recompute is None and enable_activation_checkpointing is not None:
            self.plan = replace(self.plan, recompute="layer" if enable_activation_checkpointing else "none")
        has_dropout = model.spec.has_dropout or any(layer.spec.dropout for layer in adapters(model).values())
        if self.plan.share_prefixes and has_dropout and any(each.requires_grad for each in model.parameters()):
            note("Prefix sharing is off, because with dropout each sequence draws its own noise.")
            self.plan = replace(self.plan, share_prefixes=False)

    def serve(self, objective: Objective, checkpointer: HFCheckpointer) -> None:
        """Provide for what the run's objective needs. Call this before `choose_plan`."""
        name = type(objective).__name__
        if self.reference and not objective.reference:
            raise UserError(f"{name} compares with no other model. Remove ref_checkpointer, or choose DPO or IPO.")
        if objective.reference == "logits" and not self.reference:
            raise UserError(f"{name} needs a teacher. Use the recipe distill.")
        if objective.reference and not self.reference:
            self.reference = starting_model(self.model, checkpointer)
        self.backend = replace(self.backend, two_heads=objective.reference == "logits")

    def assume(self, card: Card) -> None:
        """Plan for that card in place of the device. The run can then be described, but not started."""
        self._ask(device="cuda", card=card)
        self.available_memory = card.memory

    def keep_dtype(self, earlier: str | None) -> None:
        """`auto` means what it meant when the run began, so that a resumed run has the same frozen weights."""
        if self._asked["dtype"] == "auto" and earlier:
            self._ask(dtype=earlier)

    def choose_plan(
        self,
        data: Loader,
        state_bytes: float = ADAM_STATE,
        *,
        elementwise: bool = True,
        earlier: Mapping[str, Any] | None = None,
    ) -> None:
        """`state_bytes` is what the optimizer keeps for each trained value, and `elementwise` that it may get pieces.

        An `earlier` choice stands if its layout is still allowed. Every process must call this.
        """
        if not self._has_kernels:
            self._choose_kernels()
        plan, device = self.plan, self.backend.device
        frozen = [self.reference.model] if self.reference else []
        layouts = allowed_layouts(
            plan, self.model, world.size(), elementwise=elementwise, may_offload=device.type == "cuda", frozen=frozen
        )
        if earlier and Layout.of(earlier) in layouts:
            plan, layouts = replace(plan, **earlier), [Layout.of(earlier)]
        entries = data.dataset.entries
        # With sharing inside an example, either of these two may be the largest.
        largest = (data.dataset[int(entries[key].argmax())] for key in ("tokens", "longest"))
        longest = max(map(self._size, largest))
        dealt = (deal(step, layouts[0].shares, plan.share_prefixes) for step in islice(data, _SAMPLED_STEPS))
        shares = [share for step in dealt for share in step if share]
        free = world.gathered(self.available_memory or available_memory(device))
        available = min(filter(None, free), default=None)
        chosen = choose_plan(plan, layouts, self.model, self.backend, shares, longest, state_bytes, available, frozen)
        self.chosen = world.gathered(chosen)[0]

    def check_devices(self) -> None:
        """A plan may be described for another machine, but it cannot run there."""
        if reason := absence(self.backend.device):
            raise UserError(reason)
        check_processes(self.plan, world.size())
        if self.plan.shard_stage and share_count(self.plan, world.size()) == 1 and not self.plan.offload:
            note("plan.shard_stage has no effect, since there is no other process to shard with.")
        if self.plan.offload and self.backend.device.type == "mps":
            raise UserError("plan.offload saves nothing on mps, whose memory is the host's. Remove it.")
        if world.size() > 1:
            connect(self.backend.device)

    def load(self, checkpointer: HFCheckpointer, seed: int) -> None:
        """Move this process's part of the model from the meta device to the real one."""
        self.placement, self.backend = load_placed(self.model, checkpointer, self.chosen, self.backend, seed)
        if self.reference:
            self.reference.load(self.chosen, self.backend, self.model)
        if self.backend.device.type == "cpu":
            release_freed_memory()
            reuse_freed_memory()

    def prepare(self, examples: Sequence[Example]) -> list[Prepared]:
        """Lay a step out and start its copy to the device. Called ahead of `run`, that overlaps the step before."""
        key = examples, self.chosen, self.backend, torch.is_grad_enabled()
        if self._ahead is None or self._ahead[0][0] is not examples or self._ahead[0][1:] != key[1:]:
            batches = self.microbatches(examples, self.placement.share)
            self._ahead = key, [(batch.to(self.backend.place), batch) for batch in batches]
        return self._ahead[1]

    def microbatches(self, examples: Sequence[Example], own: int) -> list[Batch]:
        """Those of share number `own` of a step, on the CPU."""
        chosen, budget, shared = self.chosen, self.chosen.microbatch_tokens, self.chosen.share_prefixes
        shares = deal(examples, chosen.shares, shared)
        if chosen.sharded:
            groups = cut_in_step(shares[own - own % chosen.shard :][: chosen.shard], own % chosen.shard, budget, shared)
        else:
            groups = [each.examples for each in cut(shares[own], budget, shared)]
        trim = not torch.is_grad_enabled()  # that matters for the short choices of a question
        return [build_batch(each, share_prefixes=shared, multiple=self.backend.multiple, trim=trim) for each in groups]

    def run(self, examples: Sequence[Example], objective: Objective, count: float) -> tuple[dict[str, Tensor], int]:
        """The objective's sums, each divided by `count`, and the number of tokens computed. It waits for nothing.

        With gradients enabled, this leaves the loss's gradient in `placement.trained`. A step that runs out of memory
        is tried again with a smaller plan, unless the model is split. Every process calls this, with the same examples.
        """
        totals, computed = _over_processes(*self._run_share(examples, objective, count), self.chosen)
        if torch.is_grad_enabled():
            self.placement.sum_gradients()
        if self._scales_loss:
            self.loss_scale.unscale(self.placement.trained.values())
        return totals, computed

    def train_step(
        self, examples: Sequence[Example], objective: Objective, count: float, meanwhile: Callable[[], object]
    ) -> Step:
        """`run`, and its one wait for the device. `meanwhile` is called while the device is still at work.

        A step whose gradients overflow fp16 runs again at a lower scale.
        """
        while True:
            totals, computed = self.run(examples, objective, count)
            norm = self.placement.gradient_norm()
            meanwhile()
            *sums, size = torch.stack([each.to(norm) for each in (*totals.values(), norm)]).tolist()
            step = Step(dict(zip(totals, sums, strict=True)), size, norm, computed)
            if not self._scales_loss or self.loss_scale.accept(step.sums["loss"], size):
                return step

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradients and no dropout, so prefixes may be shared. A plan that shrinks in here is not kept."""
        chosen, was_training = self.chosen, self.model.training
        self.chosen = replace(chosen, share_prefixes=self._may_share, recompute="none")
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.chosen = chosen
            self.model.train(was_training)

    def infer(self, batch: Batch, mixing: Mixing, score: Score, backend: Backend, recompute: Recompute) -> Tensor:
        """The model's scores, without gradients. Every process of a split model calls this, and gets the leader's."""
        forward = partial(self.model, batch, mixing, score, backend, recompute)
        pipeline = self.placement.pipeline
        scores: Tensor = pipeline.relay(forward, len(batch.tokens)) if pipeline else forward()
        if self.chosen.split:
            shape = world.gathered(scores.shape)[0]
            scores = scores.contiguous() if world.is_leader() else scores.new_empty(shape)
            torch.distributed.broadcast(scores, 0)
        return scores

    def _ask(self, **changes: Any) -> None:
        self._asked |= changes
        self.backend = replace(on_own_device(choose_backend(**self._asked)), two_heads=self.backend.two_heads)
        self._has_kernels = False

    def _choose_kernels(self) -> None:
        if self._asked["offload"] and not self.backend.offload:
            note(f"enable_activation_offloading has no effect on {self.backend.device.type}.")
        if self.backend.weights == torch.float16 != self.backend.compute:
            note(f"A CPU is too slow in fp16, so the fp16 weights are computed in {dtype_name(self.backend.compute)}.")
        self.backend, self._has_kernels = with_kernels(self.backend, self.model, self.plan.kernels), True

    def _run_share(
        self, examples: Sequence[Example], objective: Objective, count: float
    ) -> tuple[dict[str, Tensor], int]:
        while True:
            microbatches = self.prepare(examples)
            try:
                return self._run(microbatches, objective, count), sum(each.computed_tokens for each, _ in microbatches)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if self.chosen.split:  # the other processes are in the middle of this step
                    raise UserError(
                        f"Out of memory on {self.backend.device} with plan.microbatch_tokens="
                        f"{self.chosen.microbatch_tokens} and plan.recompute={self.chosen.recompute}. Lower the first, "
                        "set plan.recompute=layer or plan.shard_stage=3, or let `tunekit autotune` find what fits."
                    ) from error
            self._shrink([batch for batch, _ in microbatches])  # outside the handler, which holds the step's tensors

    def _run(self, microbatches: list[Prepared], objective: Objective, count: float) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        placement, trains = self.placement, torch.is_grad_enabled()
        # FSDP2 averages the shards' gradients, and each tensor peer takes an equal part of the loss.
        divisor = count * self.chosen.tensor / self.chosen.shard / (self.loss_scale.value if self._scales_loss else 1)

        ahead: dict[int, Tensor | None] = {}

        def forward(number: int, stream: Tensor | None) -> Tensor:
            frozen = ahead.pop(number) if ahead else self._frozen_pass(objective, *microbatches[number])
            output = self._scores(objective, *microbatches[number], frozen, stream)
            if self.model.reads("lm_head", self.model.stage):
                sums = _sums(objective, output, microbatches[number][0])
                for name, value in sums.items():
                    totals[name] = totals.get(name, 0) + torch.as_tensor(value).detach() / count
                output = sums["loss"] / divisor
            if trains and (shards := placement.shards):
                output.register_hook(lambda _: shards.before_backward(last=number == len(microbatches) - 1))
            return output

        if trains:
            self.model.zero_grad()
        other = self.reference.computing() if self.reference and objective.reference else nullcontext()
        with placement.computing(), adapters_fixed(self.model), other:
            if placement.pipeline:  # whose schedule leaves no room for other messages
                ahead |= {number: self._frozen_pass(objective, *each) for number, each in enumerate(microbatches)}
                placement.pipeline.run(forward, [len(batch.tokens) for batch, _ in microbatches])
                return totals
            for number in range(len(microbatches)):
                loss = forward(number, None)
                if trains:
                    loss.backward()
                del loss  # and its graph, before the next one is built
        return totals

    def _frozen_pass(self, objective: Objective, batch: Batch, on_cpu: Batch) -> Tensor | None:
        if not objective.reference:
            return None
        source = self.reference or self
        score = scoring_like(self.model.lm_head) if objective.reference == "scores" else None
        with nullcontext() if self.reference else adapters_off(self.model):
            output = frozen_pass(source.model, source.placement, source.backend, score, batch, on_cpu)
        return output if self.model.reads("lm_head", self.model.stage) else None

    def _scores(
        self, objective: Objective, batch: Batch, on_cpu: Batch, frozen: Tensor | None, stream: Tensor | None
    ) -> Tensor:
        score: Score = objective.score
        if frozen is not None and self.reference and objective.reference == "logits":
            (batch, score), frozen = self.reference.scoring(objective, batch, frozen), None
        mixing = tree_mixing(on_cpu, self.backend)
        scores: Tensor = self.model(batch, mixing, score, self.backend, self.chosen.recompute, stream)
        return scores if frozen is None else torch.stack([scores, frozen], 1)

    @property
    def _scales_loss(self) -> bool:
        return self.backend.compute == torch.float16 and torch.is_grad_enabled()

    def _size(self, example: Example) -> int:
        return tree_size(example.sequences) if self.plan.share_prefixes else example.token_count

    def _shrink(self, microbatches: list[Batch]) -> None:
        longest = max(self._size(example) for each in microbatches for example in each.examples)
        largest = max(each.computed_tokens for each in microbatches)
        smaller = self.chosen.smaller(largest, longest, may_recompute=self.plan.recompute is None)
        if smaller is None:
            fix = "" if self.chosen.recompute == "layer" else "set plan.recompute=layer, "
            raise UserError(
                f"Out of memory on {self.backend.device} with one example of {longest:,} tokens. "
                f"To make it fit, {fix}lower tokenizer.max_seq_len, or use a smaller model."
            )
        self.chosen = smaller
        warn(
            f"Out of memory. The step runs again with plan.microbatch_tokens={smaller.microbatch_tokens} "
            f"and plan.recompute={smaller.recompute}, which give the same result."
        )


def _sums(objective: Objective, scores: Tensor, batch: Batch) -> Mapping[str, Tensor]:
    result = objective.loss(scores, batch) if batch.examples else scores.sum()  # filler has no scores
    sums = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(sums.get("loss"), Tensor) or sums["loss"].ndim:
        raise UserError(f"{type(objective).__name__}.loss must return one sum, or a mapping with it as 'loss'.")
    return sums


def _over_processes(sums: dict[str, Tensor], computed: int, layout: Layout) -> tuple[dict[str, Tensor], int]:
    if world.size() == 1:
        return sums, computed
    parts = world.gathered(({name: float(value) for name, value in sums.items()}, computed))
    parts = parts[:: layout.tensor][: layout.shares]  # one peer of each share's last stage
    names = dict.fromkeys(name for each, _ in parts for name in each)
    totals = {name: torch.tensor(sum(each.get(name, 0) for each, _ in parts)) for name in names}
    return totals, sum(tokens for _, tokens in parts)
