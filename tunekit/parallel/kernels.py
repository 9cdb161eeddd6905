"""Gives a model the kernels that work for its shapes, and has the ranks of a split model agree on formats."""

from dataclasses import replace

import torch

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.ops.backend import Backend, Kernels
from tunekit.ops.choice import choose_kernels
from tunekit.ops.rope import HeadShape
from tunekit.ops.trials import Shapes
from tunekit.plan import KernelChoice


def with_kernels(backend: Backend, model: Decoder, wanted: KernelChoice) -> Backend:
    spec = model.spec
    shapes = Shapes(
        spec.width,
        spec.mlp_width,
        HeadShape(spec.heads, spec.kv_heads, spec.head_size, spec.gated_attention),
        frequencies=len(spec.rope.frequencies(spec.head_size)) if spec.rope else 0,
        bias=spec.qkv_bias,
        qk_norm=spec.qk_norm,
        norm_offset=spec.norm_offset,
        attention_dropout=bool(spec.attention_dropout),
        quantised=model.quantised,
        dora=any(layer.spec.dora for layer in adapters(model).values()),
        trained=model.model.norm.weight.requires_grad,
    )
    if spec.recurrence:
        shapes = shapes._replace(recurrence=spec.recurrence.heads, window=spec.recurrence.window)
    return choose_kernels(backend, shapes, wanted)


def agreed(backend: Backend) -> Backend:
    """The ranks of a split model exchange tensors, whose shapes and formats follow from their dtypes."""
    each = world.gathered(backend)
    if len({one.weights for one in each}) > 1:
        raise UserError("The processes differ in dtype, but they share one model. Set the same dtype on every machine.")
    if any(one.compute != backend.compute for one in each):
        return replace(backend, compute=torch.float32, kernels=Kernels())  # which were checked for another dtype
    return backend
