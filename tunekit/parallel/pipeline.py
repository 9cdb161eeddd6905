"""Runs micro-batches through the stages of a pipeline, on torch's schedules.

Those need messages of one size. So the messages are padded, and the micro-batches are not: no filler is computed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from tunekit.parallel.memory import ROUND_PER_STAGE

# Takes a micro-batch's number and the residual stream, which the first stage lacks. Returns that, or at last the loss.
Pass = Callable[[int, Tensor | None], Tensor]


class Pipeline:
    """The group's first rank is the last stage, so that rank 0, whose state is saved, computes the loss."""

    def __init__(self, group: Any, width: int, device: torch.device) -> None:
        self._group, self._width, self._device = group, width, device
        self._count = group.size()
        self.stage = self._count - 1 - group.rank()

    def run(self, forward: Pass, sizes: Sequence[int], *, training: bool) -> None:
        """`sizes` are the micro-batches' tokens. `training` runs the backward passes too."""
        rounds = -(-len(sizes) // (ROUND_PER_STAGE * self._count))
        for numbers in torch.arange(len(sizes)).chunk(rounds) if sizes else []:
            try:
                self._round(forward, {number: sizes[number] for number in numbers.tolist()}, training)
            except RuntimeError as error:
                raise error.__cause__ or error from None  # torch wraps what a stage raises

    def relay(self, forward: Callable[[Tensor | None], Tensor], size: int) -> Tensor:
        """One forward pass, a stage at a time. Returns this stage's output."""
        stream = None
        if self.stage:
            stream = torch.empty(size, self._width, device=self._device)
            distributed.recv(stream, group=self._group, group_src=self._group.rank() + 1)
        output = forward(stream)
        if self._group.rank():
            distributed.send(output, group=self._group, group_dst=self._group.rank() - 1)
        return output

    def _round(self, forward: Pass, sizes: dict[int, int], trains: bool) -> None:
        first, last = self.stage == 0, self.stage == self._count - 1
        message = torch.empty(max(sizes.values()), self._width, device="meta", requires_grad=trains)
        tickets = torch.zeros(len(sizes), device=self._device)  # a schedule cuts its input into the micro-batches
        stage = PipelineStage(
            _Stage(forward, sizes, first=first, last=last),
            self.stage,
            self._count,
            self._device,
            input_args=(tickets[:1] if first else message,),
            output_args=(tickets[:1] if last else message,),
            group=self._group,
        )
        stage.stage_index_to_group_rank = {number: self._count - 1 - number for number in range(self._count)}
        kind = Schedule1F1B if trains and len(sizes) >= self._count else ScheduleGPipe
        schedule = kind(stage, len(sizes), (lambda loss, _: loss.sum()) if trains else None, scale_grads=False)
        schedule.step(*[tickets] * first, target=tickets if last else None, return_outputs=False)


class _Stage(nn.Module):
    def __init__(self, forward: Pass, sizes: dict[int, int], *, first: bool, last: bool) -> None:
        super().__init__()
        self._forward, self._first, self._last = forward, first, last
        self._waiting, self._message = iter(sizes.items()), max(sizes.values())

    def forward(self, message: Tensor) -> Tensor:
        number, size = next(self._waiting)
        output = self._forward(number, None if self._first else message[:size])
        return output.reshape(1) if self._last else F.pad(output, (0, 0, 0, self._message - size))
