"""Puts this process's part of a model in place, and knows which process holds which piece of each parameter.

Whatever the layout, one rule gives the gradients: each is summed over the processes that hold the same piece.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from tunekit import world
from tunekit.checkpoint.huggingface import EMBEDDING, HEAD, Fetch
from tunekit.checkpoint.pieces import Box, assemble
from tunekit.models.decoder import Decoder
from tunekit.modules.peers import Peers
from tunekit.ops.backend import Backend
from tunekit.parallel.layouts import Layout, stages
from tunekit.parallel.replicas import backends, connect, sum_gradients
from tunekit.parallel.tensor import cut_axis, keep_own_part

if TYPE_CHECKING:
    from tunekit.parallel.pipeline import Pipeline
    from tunekit.parallel.shards import Shards


class Placement:
    """Make it while the model is on the meta device, `place` each layer as it loads and then the model, and `survey`.

    Tensor peers talk most, so they are neighbouring ranks; then come shards, replicas and pipeline stages.
    """

    def __init__(self, model: Decoder, layout: Layout, backend: Backend) -> None:
        self._model, self.layout, self._device = model, layout, backend.device
        self.outline = copy.deepcopy(model) if layout.split else model  # has the whole shapes
        self.share = world.rank() // layout.tensor % layout.shares
        self.trained: dict[str, nn.Parameter] = {}
        self.boxes: dict[str, Box] = {}
        self.shards: Shards | None = None
        self.pipeline: Pipeline | None = None
        self._holders: dict[str, dict[Box, list[int]]] = defaultdict(dict)
        self._dtypes: dict[str, torch.dtype] = {}
        self._sums: list[tuple[Any, list[str]]] = []
        self._own_world = layout.split and not distributed.is_initialized()
        if self._own_world:  # FSDP2 needs one, even to offload
            distributed.init_process_group(backends(), store=distributed.HashStore(), rank=0, world_size=1)
        if layout.split:
            self._join(backend)

    def _join(self, backend: Backend) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        from tunekit.parallel.pipeline import Pipeline
        from tunekit.parallel.shards import Shards

        layout, model, names = self.layout, self._model, ("pipeline", "replicate", "shard", "tensor")
        mesh = init_device_mesh(self._device.type, tuple(getattr(layout, each) for each in names), mesh_dim_names=names)
        if layout.sharded:
            self.shards = Shards(mesh["shard"], layout, backend)
        if layout.tensor > 1:
            model.peers = Peers(mesh.get_group("tensor"), mesh.get_local_rank("tensor"), layout.tensor)
        if layout.pipeline > 1:
            connect(self._device, group := mesh.get_group("pipeline"))
            self.pipeline = Pipeline(group, model.spec.width, self._device)
            model.stage = stages(model.spec, layout.pipeline)[self.pipeline.stage]

    def place(self, part: nn.Module) -> None:
        """Drop what others hold of a part that has just been loaded whole."""
        if self.layout.tensor > 1 and part is not self._model:
            keep_own_part(part, self._model.peers)
        if self.shards:
            self.shards.add(part)

    def survey(self) -> None:
        starts = {name: [0] * each.ndim for name, each in self._model.named_parameters() if not each.is_meta}
        for name, start in starts.items():
            parameter = self._model.get_parameter(name)
            if (axis := cut_axis(name)) is not None:
                start[axis] = self._model.peers.rank * parameter.shape[axis]
            start[0] += self.shards.first_row(parameter) if self.shards else 0
        if self.shards:
            self.shards.show_pieces(self._model)
        pieces = {name: self._model.get_parameter(name) for name in starts}
        self.boxes = {name: Box.at(starts[name], piece.shape) for name, piece in pieces.items()}
        self.trained = {name: piece for name, piece in pieces.items() if piece.requires_grad}
        dtypes = {name: piece.dtype for name, piece in pieces.items()}
        for rank, (boxes, their_dtypes) in enumerate(world.gathered((self.boxes, dtypes))):
            self._dtypes |= their_dtypes
            for name, box in boxes.items():
                if not box.is_empty:
                    self._holders[name].setdefault(box, []).append(rank)
        together = defaultdict(list)
        for name in (name for name, each in self.outline.named_parameters() if each.requires_grad):
            for ranks in self._holders[name].values():
                together[tuple(ranks)].append(name)
        for members in sorted(each for each in together if len(each) > 1):  # all make every group, in one order
            group = distributed.new_group(list(members)) if len(members) < world.size() else None
            if world.rank() in members:
                connect(self._device, group)
                self._sums.append((group, together[members]))

    def owns(self, name: str) -> bool:
        """Whether no earlier rank holds this process's piece. Between them, the processes own each value once."""
        return any(ranks[0] == world.rank() for ranks in self._holders[name].values())

    def sum_gradients(self) -> None:
        for group, names in self._sums:
            sum_gradients([self.trained[name] for name in names], group)

    def gradient_norm(self) -> Tensor:
        pieces = [each for name, each in self.trained.items() if not self.layout.split or self.owns(name)]
        norm = torch.nn.utils.get_total_norm([each.grad for each in pieces if each.grad is not None])
        return torch.tensor(world.gathered(float(norm))).norm() if self.layout.split else norm

    def computing(self) -> AbstractContextManager[None]:
        """Around passes of the model."""
        return self.shards.computing() if self.shards else nullcontext()

    @contextmanager
    def gathering(self) -> Iterator[Fetch | None]:
        """Every process enters this. The leader may then fetch whole parameters, while the others wait and serve."""
        if not self.layout.split:
            yield None
        elif world.is_leader():
            try:
                yield self._fetch
            finally:
                world.gathered(None)
        else:
            while name := world.gathered(None)[0]:
                if self.owns(name):
                    distributed.send(self._piece(name), 0)
            yield None

    def close(self) -> None:
        if self._own_world:
            distributed.destroy_process_group()
            self._own_world = False

    def _fetch(self, name: str) -> Tensor:
        name = EMBEDDING if name == HEAD and self._model.spec.tied else name
        world.gathered(name)

        def receive(box: Box) -> Tensor:
            if (rank := self._holders[name][box][0]) == 0:
                return self._piece(name)
            distributed.recv(piece := torch.empty(box.shape, dtype=self._dtypes[name]), rank)
            return piece

        return assemble(Box.around(self._holders[name]), list(self._holders[name]), receive)

    def _piece(self, name: str) -> Tensor:
        return self._model.get_parameter(name).detach().cpu().contiguous()
