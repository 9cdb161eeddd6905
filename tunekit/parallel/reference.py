"""The frozen model that an objective compares with: DPO's reference, or a teacher."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tunekit.adapters.swap import adapters, adapters_fixed
from tunekit.batch import Batch
from tunekit.checkpoint import HFCheckpointer
from tunekit.losses import Objective
from tunekit.models.decoder import Decoder
from tunekit.modules.head import Score
from tunekit.modules.mixing import tree_mixing
from tunekit.ops.backend import Backend
from tunekit.parallel.kernels import with_kernels
from tunekit.parallel.loading import load_placed
from tunekit.parallel.placement import Placement
from tunekit.parallel.planning import Chosen


class Reference:
    """A second model, and what fills it. It is spread over the processes as the trained one is."""

    placement: Placement
    backend: Backend

    def __init__(self, model: Decoder, checkpointer: HFCheckpointer) -> None:
        self.model, self.checkpointer = model.requires_grad_(False).eval(), checkpointer

    def load(self, chosen: Chosen, backend: Backend, trained: Decoder) -> None:
        """`backend` is what works for the `trained` model, and so for any of its shape."""
        if (self.model.spec, self.model.quantised) != (trained.spec, trained.quantised):
            backend = with_kernels(backend, self.model, chosen.kernels)
        self.placement, self.backend = load_placed(self.model, self.checkpointer, chosen, backend, seed=0)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Its head stays whole throughout."""
        with self.placement.computing(), adapters_fixed(self.model):
            yield

    def scoring(self, objective: Objective, batch: Batch, hidden: Tensor) -> tuple[Batch, Score]:
        """Has the student's head score each chunk beside this head's logits. Row numbers stand in for the targets."""

        def score(logits: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
            with torch.no_grad():
                own = self.model.lm_head(hidden[rows], self.backend).float()
            return objective.compare(logits, batch.head_targets[rows], own)

        return replace(batch, head_targets=torch.arange(len(hidden), device=hidden.device)), score


def starting_model(model: Decoder, checkpointer: HFCheckpointer) -> Reference | None:
    """None if the model itself serves, with its adapters off."""
    if adapters(model) and all(".lora_" in name for name, each in model.named_parameters() if each.requires_grad):
        return None
    return Reference(copy.deepcopy(model), copy.copy(checkpointer))


@torch.no_grad()
def frozen_pass(
    model: Decoder, placement: Placement, backend: Backend, score: Score | None, batch: Batch, on_cpu: Batch
) -> Tensor:
    """Of a pipeline's stages, only the last gets the result."""
    forward = partial(model, batch, tree_mixing(on_cpu, backend), score, backend, "none")
    output: Tensor = placement.pipeline.relay(forward, len(batch.tokens)) if placement.pipeline else forward()
    return output
