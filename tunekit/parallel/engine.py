"""Runs this process's share of a step forward and backward, and sums the result with the other processes'."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from tunekit import world
from tunekit.adapters.swap import adapters, adapters_fixed
from tunekit.batch import Batch, Example, build_batch, tree_size
from tunekit.checkpoint import HFCheckpointer
from tunekit.data import Loader
from tunekit.errors import UserError
from tunekit.losses import Objective
from tunekit.models.decoder import Decoder
from tunekit.modules.attention import tree_attention
from tunekit.modules.backend import absence, choose_backend, dtype_name
from tunekit.parallel.loss_scale import LossScale
from tunekit.parallel.memory import ADAM_STATE, is_out_of_memory, release_freed_memory, reuse_freed_memory
from tunekit.parallel.microbatches import cut
from tunekit.parallel.planning import Chosen, choose_plan
from tunekit.parallel.replicas import connect, deal, on_own_device, sum_gradients
from tunekit.parallel.startup import working_backend
from tunekit.plan import Plan
from tunekit.terminal import note, warn

_SAMPLED_STEPS = 4
Prepared = tuple[Batch, Tensor]  # a micro-batch on the device, and its subtree ends on the CPU


class Engine:
    """`enable_activation_checkpointing` sets the plan's `recompute` where that is left open."""

    chosen: Chosen

    def __init__(
        self,
        model: Decoder,
        plan: Plan | None = None,
        *,
        device: str = "auto",
        dtype: str = "bf16",
        compile: bool = False,
        enable_activation_checkpointing: bool | None = None,
        enable_activation_offloading: bool = False,
    ) -> None:
        self.model = model
        self._ahead: tuple[tuple[object, ...], list[Prepared]] | None = None
        self.backend = on_own_device(
            choose_backend(device, dtype, compile=compile, offload=enable_activation_offloading)
        )
        self.plan = plan or Plan()
        self.plan = replace(self.plan, replicate=self.plan.replicate or world.size())
        self.loss_scale = LossScale()
        if self.plan.recompute is None and enable_activation_checkpointing is not None:
            self.plan = replace(self.plan, recompute="layer" if enable_activation_checkpointing else "none")
        if enable_activation_offloading and not self.backend.offload:
            note(f"enable_activation_offloading has no effect on {self.backend.device.type}.")
        if self.backend.weights == torch.float16 != self.backend.compute:
            note(f"A CPU is too slow in fp16, so the fp16 weights are computed in {dtype_name(self.backend.compute)}.")
        if self.plan.share_prefixes and any(layer.spec.dropout for layer in adapters(model).values()):
            note("Prefix sharing is off, because with dropout each sequence draws its own noise.")
            self.plan = replace(self.plan, share_prefixes=False)

    def choose_plan(self, data: Loader, state_bytes: float = ADAM_STATE) -> None:
        """`state_bytes` is what the optimizer keeps for each trained value."""
        entries = data.dataset.entries
        # With sharing inside an example, either of these two may be the largest.
        largest = (data.dataset[int(entries[key].argmax())] for key in ("tokens", "longest"))
        longest = max(map(self._size, largest))
        shares = [share for step in islice(data, _SAMPLED_STEPS) for share in self._shares(step) if share]
        self.chosen = choose_plan(self.plan, self.model, self.backend, shares, longest, state_bytes)

    def check_devices(self) -> None:
        """A plan may be described for another machine, but it cannot run there."""
        if reason := absence(self.backend.device):
            raise UserError(reason)
        if (replicas := self.plan.replicate) != (size := world.size()):
            raise UserError(
                f"plan.replicate={replicas}, but the run has {size} process{'es' * (size > 1)}. Remove that key, or "
                f"put --nproc-per-node {replicas} before the recipe."
            )
        if size > 1:
            connect(self.backend.device)

    def load(self, checkpointer: HFCheckpointer, seed: int) -> None:
        """Move the model from the meta device to the real one."""
        if self.backend.device.type == "cuda" and self.backend.device.index is not None:
            torch.cuda.set_device(self.backend.device)
        try:
            checkpointer.load(self.model, self.backend.device, self.backend.weights, seed)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fix = "Use" if self.model.quantised else "Train LoRA with model.quantize_base=true, or use"
            raise UserError(f"The weights alone do not fit on {self.backend.device}. {fix} a smaller model.") from error
        self.backend = working_backend(self.model, self.backend, self.chosen.recompute)
        if self.backend.device.type == "cpu":
            release_freed_memory()
            reuse_freed_memory()

    def prepare(self, examples: Sequence[Example]) -> list[Prepared]:
        """Lay a step out and start its copy to the device. Called ahead of `run`, that overlaps the step before."""
        key = examples, self.chosen, self.backend
        if self._ahead is None or self._ahead[0][0] is not examples or self._ahead[0][1:] != key[1:]:
            share, own = self.chosen.share_prefixes, self._shares(examples)[world.rank()]
            groups = (each.examples for each in cut(own, self.chosen.microbatch_tokens, share))
            batches = (build_batch(group, share_prefixes=share, multiple=self.backend.multiple) for group in groups)
            self._ahead = key, [(batch.to(self.backend.device), batch.subtree_end) for batch in batches]
        return self._ahead[1]

    def run(self, examples: Sequence[Example], objective: Objective, count: float) -> tuple[dict[str, Tensor], int]:
        """The objective's sums, each divided by `count`, and the number of tokens computed.

        With gradients enabled, this leaves the loss's gradient in the model. A step that runs out of memory is
        tried again with a smaller plan. Every process must call this, with the same examples.
        """
        sums, computed = self._run_share(examples, objective, count)
        if world.size() == 1:
            return sums, computed
        if torch.is_grad_enabled():
            sum_gradients(self.model.parameters())
        parts = world.gathered(({name: float(value) for name, value in sums.items()}, computed))
        names = dict.fromkeys(name for each, _ in parts for name in each)
        totals = {name: torch.tensor(sum(each.get(name, 0) for each, _ in parts)) for name in names}
        return totals, sum(tokens for _, tokens in parts)

    def _shares(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        return deal(examples, self.plan.replicate or 1, self.plan.share_prefixes)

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
            self._shrink([batch for batch, _ in microbatches])  # outside the handler, which holds the step's tensors

    def _run(self, microbatches: list[Prepared], objective: Objective, count: float) -> dict[str, Tensor]:
        with adapters_fixed(self.model):
            while True:
                if torch.is_grad_enabled():
                    self.model.zero_grad()
                totals: dict[str, Tensor] = {}
                for batch, subtree_end in microbatches:
                    for name, value in self._pass(batch, subtree_end, objective, count).items():
                        totals[name] = totals.get(name, 0) + value
                if not (self._scales_loss and totals) or self.loss_scale.accept(
                    totals["loss"], self.model.parameters()
                ):
                    return totals

    @property
    def _scales_loss(self) -> bool:
        return self.backend.compute == torch.float16 and torch.is_grad_enabled()

    def _pass(self, batch: Batch, subtree_end: Tensor, objective: Objective, count: float) -> dict[str, Tensor]:
        """A function of its own, so that the graph is gone before the next one is built."""
        attend = tree_attention(subtree_end, self.backend)
        result = objective.loss(self.model(batch, attend, objective.score, self.backend, self.chosen.recompute), batch)
        sums = result if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(sums.get("loss"), Tensor) or sums["loss"].ndim:
            raise UserError(f"{type(objective).__name__}.loss must return one sum, or a mapping with it as 'loss'.")
        if torch.is_grad_enabled():
            (sums["loss"] / (count / self.loss_scale.value if self._scales_loss else count)).backward()
        return {name: torch.as_tensor(value).detach() / count for name, value in sums.items()}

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
