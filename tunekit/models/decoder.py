"""The decoder. Its parameters have Hugging Face's names, so checkpoints need no key map."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tunekit.batch import Batch
from tunekit.models.spec import ModelSpec
from tunekit.modules.attention import Attend
from tunekit.modules.backend import Backend
from tunekit.modules.head import Score, score_in_chunks
from tunekit.modules.linear import Linear
from tunekit.modules.mlp import MLP
from tunekit.modules.norm import LayerNorm, RMSNorm
from tunekit.modules.peers import Peers
from tunekit.modules.rope import rotate
from tunekit.modules.saving import LeanSaving
from tunekit.modules.scoring import Scoring, alibi_slopes
from tunekit.plan import Recompute


class Context(NamedTuple):
    """What every layer needs for one batch."""

    attend: Attend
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
        self.head_size = spec.head_size
        self.q_proj = Linear(spec.width, spec.heads * spec.head_size, spec.qkv_bias)
        self.k_proj = Linear(spec.width, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.v_proj = Linear(spec.width, spec.kv_heads * spec.head_size, spec.qkv_bias)
        self.o_proj = Linear(spec.heads * spec.head_size, spec.width, spec.output_bias)
        spans = (spec.heads, spec.kv_heads) if spec.qk_norm_spans_heads else (1, 1)
        self.q_norm, self.k_norm = (_norm(spec, each * spec.head_size) if spec.qk_norm else None for each in spans)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        q, k, v = (each(x).unflatten(1, (-1, self.head_size)) for each in (self.q_proj, self.k_proj, self.v_proj))
        mixed = context.run("product", self._mix, q, k, v, context)
        output: Tensor = self.o_proj(_rows(mixed, keep))
        return output

    def _mix(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if self.q_norm and self.k_norm:
            q, k = _normalised(q, self.q_norm, context.dtype), _normalised(k, self.k_norm, context.dtype)
        if context.angles:
            q, k = rotate(q, *context.angles), rotate(k, *context.angles)
        return context.attend(q, k, v, context.scoring)


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.parallel, self.dropout = spec.parallel, spec.residual_dropout
        self.input_layernorm = _norm(spec, spec.width)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = None if spec.shared_norm or spec.parallel else _norm(spec, spec.width)
        self.mlp = MLP(spec.width, spec.mlp_width, spec.mlp_bias)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        """`x` is the fp32 residual stream. With `keep`, only those rows are finished and returned."""
        # Hooks on the layer, which gather its shards, stay outside of what is compiled and recomputed.
        return context.run("layer", _compiled() if context.compile else Layer.compute, self, x, context, keep)

    def compute(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        before = _rows(x, keep)
        x = before + self._update(context.run("attention", self._attend, x, context, keep), context)
        norm = self.post_attention_layernorm or self.input_layernorm
        return x + self._update(self.mlp(norm(before if self.parallel else x, context.dtype)), context)

    def _update(self, part: Tensor, context: Context) -> Tensor:
        return _dropped(context.peers.sum(part), self.dropout, self.training)

    def _attend(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        output: Tensor = self.self_attn(self.input_layernorm(x, context.dtype), context, keep)
        return output


class Body(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(spec.vocab_size, spec.width), freeze=False)
        self.layers = nn.ModuleDict({str(index): Layer(spec) for index in range(spec.layers)})
        self.norm = _norm(spec, spec.width)


class Decoder(nn.Module):
    """A pipeline's process runs only the layers of its `stage`. What it does not read stays on the meta device."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.model = Body(spec)
        self.lm_head = Linear(spec.width, spec.vocab_size, bias=False)
        self.tie_head()
        self.stage: Collection[int] = range(spec.layers)
        self.peers = Peers()

    @property
    def parts(self) -> list[nn.Module]:
        """The modules with linear layers that a pass calls."""
        return [*self.model.layers.values(), self.lm_head]

    @property
    def quantised(self) -> bool:
        return any(each.quantised for each in self.modules() if isinstance(each, Linear))

    def tie_head(self) -> None:
        if self.spec.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def reads(self, name: str, stage: Collection[int]) -> bool:
        """Whether a stage needs the parameter or the module of that name."""
        if name.startswith("model.layers."):
            return int(name.split(".")[2]) in stage
        ends = self.spec.layers - 1 in stage
        return 0 in stage or (ends and self.spec.tied) if name.startswith("model.embed_tokens") else ends

    def forward(
        self,
        batch: Batch,
        attend: Attend,
        score: Score,
        backend: Backend,
        recompute: Recompute,
        x: Tensor | None = None,
    ) -> Tensor:
        """The scores of the batch's targets. Between two stages, the residual stream `x` is returned and given."""
        angles, scoring = self.angles(batch.positions), self._scoring(batch.positions)
        context = Context(attend, angles, backend.compute, recompute, backend.compile, self.peers, scoring)
        if (stream := x) is None:
            stream = _dropped(self.model.embed_tokens(batch.tokens).float(), self.spec.embedding_dropout, self.training)
        last = self.spec.layers - 1
        with LeanSaving(backend):
            for index in self.stage:  # after the last layer, nothing needs the other rows
                stream = self.model.layers[str(index)](stream, context, batch.head_select if index == last else None)
        if last not in self.stage:
            return stream
        head = partial(score_in_chunks, self.lm_head, score=score, backend=backend)
        scores = self.peers.by_rows(head, self.model.norm(stream, backend.compute), batch.head_targets)
        return _rows(scores, batch.head_index)

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        return self.spec.rope.angles(positions, self.spec.head_size) if self.spec.rope else None

    def _scoring(self, positions: Tensor) -> Scoring | None:
        spec, slopes = self.spec, None
        if spec.alibi_bias_max:
            slopes = alibi_slopes(spec.heads, spec.alibi_bias_max, positions.device)
            slopes = slopes.chunk(self.peers.size)[self.peers.rank]
        dropout = spec.attention_dropout * self.training
        return Scoring(positions, slopes, dropout) if dropout or slopes is not None else None


def _norm(spec: ModelSpec, size: int) -> RMSNorm | LayerNorm:
    if spec.norm == "rms":
        return RMSNorm(size, spec.norm_eps)
    return LayerNorm(size, spec.norm_eps, low_precision=spec.norm == "low_precision_layer")


def _normalised(heads: Tensor, norm: RMSNorm | LayerNorm, dtype: torch.dtype) -> Tensor:
    """A norm may span one head or all."""
    output: Tensor = norm(heads if len(norm.weight) == heads.shape[-1] else heads.flatten(1), dtype)
    return output if output.ndim == heads.ndim else output.view(heads.shape)


def _dropped(x: Tensor, rate: float, training: bool) -> Tensor:
    return F.dropout(x, rate) if rate and training else x


@cache
def _compiled() -> Callable[..., Tensor]:
    """All layers share one compiled function, so depth adds no compile time."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)  # parts, shapes, grad modes
    return torch.compile(Layer.compute)


def _rows(x: Tensor, index: Tensor | None) -> Tensor:
    # Unlike x[index], this has a repeatable backward pass where indices repeat.
    return x if index is None else x.index_select(0, index)
