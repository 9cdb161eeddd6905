"""The three stages of sharding, on FSDP2. Each layer is a unit. The model's own is the head, with what is tied to it.

Stage 3 gathers a layer's weights for each pass. Stage 2 keeps them for the step. Stage 1 keeps whole gradients too,
until the step's last micro-batch. Only stage 3 shards frozen weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from tunekit.models.decoder import Decoder, Layer
from tunekit.modules.backend import Backend
from tunekit.parallel.layouts import Layout
from tunekit.parallel.memory import gathers_narrow


class Shards:
    def __init__(self, mesh: DeviceMesh, layout: Layout, backend: Backend) -> None:
        self._mesh, self._layout, self._backend = mesh, layout, backend
        self._units: list[FSDPModule] = []  # the model itself comes last

    def add(self, unit: nn.Module) -> None:
        if isinstance(unit, Decoder) and not unit.spec.tied and 0 in unit.stage:
            self.add(unit.model.embed_tokens)
        frozen_too = self._layout.shard_stage == 3
        narrow = isinstance(unit, Layer) and gathers_narrow(unit, self._backend)
        pinned = self._backend.device.type == "cuda"
        sharded: Any = fully_shard(
            unit,
            mesh=self._mesh,
            reshard_after_forward=frozen_too and not isinstance(unit, Decoder),
            mp_policy=MixedPrecisionPolicy(
                torch.bfloat16 if narrow else None, torch.float32 if narrow else None, cast_forward_inputs=False
            ),
            offload_policy=CPUOffloadPolicy(pin_memory=pinned) if self._layout.offload else OffloadPolicy(),
            ignored_params={
                each for each in unit.parameters() if each.is_meta or not (each.requires_grad or frozen_too)
            },
        )
        self._units.append(sharded)

    def before_backward(self, *, last: bool) -> None:
        stage = self._layout.shard_stage
        for unit in self._units:
            unit.set_requires_gradient_sync(last or stage > 1, recurse=False)
            # The model's own unit is gathered throughout a pass, so freeing it between two would save nothing.
            unit.set_reshard_after_backward(last or (stage == 3 and not isinstance(unit, Decoder)), recurse=False)

    def release(self) -> None:
        """Without a backward pass, gathered weights would stay, and miss the next update."""
        for unit in self._units:
            unit.reshard()

    def first_row(self, parameter: Tensor) -> int:
        """Of the rows that this process holds."""
        if not isinstance(parameter, DTensor):
            return 0
        return min(len(parameter), -(-len(parameter) // self._mesh.size()) * self._mesh.get_local_rank())

    @staticmethod
    def local(tensor: Tensor) -> Tensor:
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor
