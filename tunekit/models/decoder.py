"""The decoder. Its parameters have Hugging Face's names, so checkpoints need no key map."""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tunekit.batch import Batch
from tunekit.models.mixers import Attention, Context, DeltaNet, norm_of, rows
from tunekit.models.spec import ModelSpec
from tunekit.modules.backend import Backend
from tunekit.modules.head import Score, score_in_chunks
from tunekit.modules.linear import Linear
from tunekit.modules.mixing import Mixing
from tunekit.modules.mlp import MLP
from tunekit.modules.peers import Peers
from tunekit.modules.saving import LeanSaving
from tunekit.modules.scoring import Scoring, alibi_slopes
from tunekit.plan import Recompute


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, index: int) -> None:
        super().__init__()
        self.parallel, self.dropout = spec.parallel, spec.residual_dropout
        self.input_layernorm = norm_of(spec, spec.width)
        recurrence = spec.recurrence if spec.recurrence and index in spec.recurrence.layers else None
        self.linear_attn = DeltaNet(spec, recurrence) if recurrence else None
        self.self_attn = None if recurrence else Attention(spec)
        self.post_attention_layernorm = None if spec.shared_norm or spec.parallel else norm_of(spec, spec.width)
        self.mlp = MLP(spec.width, spec.mlp_width, spec.mlp_bias)

    def forward(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        """`x` is the fp32 residual stream. With `keep`, only those rows are finished and returned."""
        # Hooks on the layer, which gather its shards, stay outside of what is compiled and recomputed.
        return context.run("layer", _compiled() if context.compile else Layer.compute, self, x, context, keep)

    def compute(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        before = rows(x, keep)
        x = before + self._update(context.run("attention", self._mix, x, context, keep), context)
        norm = self.post_attention_layernorm or self.input_layernorm
        return x + self._update(self.mlp(norm(before if self.parallel else x, context.dtype)), context)

    def _update(self, part: Tensor, context: Context) -> Tensor:
        return _dropped(context.peers.sum(part), self.dropout, self.training)

    def _mix(self, x: Tensor, context: Context, keep: Tensor | None) -> Tensor:
        mixer: Any = self.self_attn or self.linear_attn
        output: Tensor = mixer(self.input_layernorm(x, context.dtype), context, keep)
        return output


class Body(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(spec.vocab_size, spec.width), freeze=False)
        self.layers = nn.ModuleDict({str(index): Layer(spec, index) for index in range(spec.layers)})
        self.norm = norm_of(spec, spec.width)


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
        mixing: Mixing,
        score: Score | None,
        backend: Backend,
        recompute: Recompute,
        x: Tensor | None = None,
    ) -> Tensor:
        """The scores of the batch's targets. Between two stages, the residual stream `x` is returned and given.

        Without `score`, it returns the rows that the head would get.
        """
        angles, scoring = self.angles(batch.positions), self._scoring(batch.positions)
        context = Context(mixing, angles, backend.compute, recompute, backend.compile, self.peers, scoring)
        if (stream := x) is None:
            stream = _dropped(self.model.embed_tokens(batch.tokens).float(), self.spec.embedding_dropout, self.training)
        last = self.spec.layers - 1
        with LeanSaving(backend):
            for index in self.stage:  # after the last layer, nothing needs the other rows
                stream = self.model.layers[str(index)](stream, context, batch.head_select if index == last else None)
        if last not in self.stage:
            return stream
        hidden: Tensor = self.model.norm(stream, backend.compute)
        if score is None:
            return hidden
        head = partial(score_in_chunks, self.lm_head, score=score, backend=backend)
        scores = self.peers.by_rows(head, hidden, batch.head_targets)
        return rows(scores, batch.head_index)

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        return self.spec.rope.angles(positions, self.spec.head_size) if self.spec.rope else None

    def _scoring(self, positions: Tensor) -> Scoring | None:
        spec, slopes = self.spec, None
        if spec.alibi_bias_max:
            slopes = alibi_slopes(spec.heads, spec.alibi_bias_max, positions.device)
            slopes = slopes.chunk(self.peers.size)[self.peers.rank]
        dropout = spec.attention_dropout * self.training
        return Scoring(positions, slopes, dropout) if dropout or slopes is not None else None


def _dropped(x: Tensor, rate: float, training: bool) -> Tensor:
    return F.dropout(x, rate) if rate and training else x


@cache
def _compiled() -> Callable[..., Tensor]:
    """All layers share one compiled function, so depth adds no compile time."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)  # parts, shapes, grad modes
    return torch.compile(Layer.compute)
