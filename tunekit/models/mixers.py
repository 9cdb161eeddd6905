"""The part of a layer in which tokens meet: attention, or a recurrence."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunekit.models.spec import ModelSpec, Recurrence
from tunekit.modules.linear import Linear
from tunekit.modules.mixing import Mixing
from tunekit.modules.mlp import swiglu
from tunekit.modules.norm import LayerNorm, RMSNorm
from tunekit.modules.peers import Peers
from tunekit.modules.rope import rotate
from tunekit.modules.saving import remakeable
from tunekit.modules.scoring import Scoring
from tunekit.plan import Recompute


class Context(NamedTuple):
    """What every layer needs for one batch."""

    mixing: Mixing
    angles: tuple[Tensor, Tensor] | None  # RoPE's cosines and sines
    dtype: torch.dtype
    recompute: Recompute
    compile: bool = False
    peers: Peers = Peers()
    scoring: Scoring | None = None

    def run(self, part: Recompute, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call `function`; if it is the part to recompute, keep only its inputs for the backward pass."""
        result: Tensor = checkpoint(function, *args, use_reentrant=False) if part == self.recompute else function(*args)
        return result


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.head_size, self.gated = spec.head_size, spec.gated_attention
        self.q_proj = Linear(spec.width, spec.heads * spec.head_size * (1 + self.gated), spec.qkv_bias)
        self.k_proj = Linear(spec.width, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.v_proj = Linear(spec.width, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, spec.width, spec.output_bias)
        spans = (spec.heads, spec.kv_heads) if spec.qk_norm_spans_heads else (1, 1)
        self.q_norm, self.k_norm = (norm_of(spec, each * spec.head_size) if spec.qk_norm else None for each in spans)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        q, k, v = (each(x).unflatten(1, (-1, self.head_size)) for each in (self.q_proj, self.k_proj, self.v_proj))
        q, gate = q.unflatten(1, (-1, 2)).unbind(2) if self.gated else (q, None)
        mixed = rows(context.run("product", self._mix, q, k, v, context), keep)
        output: Tensor = self.o_proj(mixed if gate is None else mixed * rows(gate, keep).sigmoid().flatten(1))
        return output

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if self.q_norm and self.k_norm:
            q, k = _normalised(q, self.q_norm, context.dtype), _normalised(k, self.k_norm, context.dtype)
        if context.angles:
            q, k = rotate(q, *context.angles), rotate(k, *context.angles)
        return context.mixing.attend(q, k, v, context.scoring)


class DeltaNet(nn.Module):
    """Gated DeltaNet. `in_proj_a` sets how fast the state decays, and `in_proj_b` how strongly a token writes to it."""

    def __init__(self, spec: ModelSpec, recurrence: Recurrence) -> None:
        super().__init__()
        self.heads = heads = recurrence.heads
        channels, inner = sum(heads.channels), heads.channels[1]
        self.dt_bias, self.A_log = nn.Parameter(torch.empty(heads.values)), nn.Parameter(torch.empty(heads.values))
        self.conv1d = nn.Conv1d(channels, channels, recurrence.window, groups=channels, bias=False)
        self.in_proj_qkv, self.in_proj_z = Linear(spec.width, channels, False), Linear(spec.width, inner, False)
        self.in_proj_b, self.in_proj_a = (Linear(spec.width, heads.values, False) for _ in range(2))
        self.norm = RMSNorm(heads.value_size, spec.norm_eps)
        self.out_proj = Linear(inner, spec.width, False)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        assert context.mixing.recur is not None
        g = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        beta, taps = self.in_proj_b(x).float().sigmoid(), self.conv1d.weight[:, 0].T.float().contiguous()
        mixed = context.run("product", context.mixing.recur, self.in_proj_qkv(x), taps, g, beta, self.heads)
        normalised = self.norm(rows(mixed, keep), context.dtype)
        flat = normalised.flatten(1)
        if not torch.compiler.is_compiling():
            flat = remakeable(flat, partial(torch.flatten, start_dim=1), normalised)
        output: Tensor = self.out_proj(swiglu(self.in_proj_z(rows(x, keep)), flat))
        return output


def norm_of(spec: ModelSpec, size: int) -> RMSNorm | LayerNorm:
    if spec.norm == "rms":
        return RMSNorm(size, spec.norm_eps, spec.norm_offset)
    return LayerNorm(size, spec.norm_eps, low_precision=spec.norm == "low_precision_layer")


def rows(x: Tensor, index: Tensor | None) -> Tensor:
    # Unlike x[index], this has a repeatable backward pass where indices repeat.
    return x if index is None else x.index_select(0, index)


def _normalised(heads: Tensor, norm: RMSNorm | LayerNorm, dtype: torch.dtype) -> Tensor:
    """A norm may span one head or all."""
    output: Tensor = norm(heads if len(norm.weight) == heads.shape[-1] else heads.flatten(1), dtype)
    return output if output.ndim == heads.ndim else output.view(heads.shape)
