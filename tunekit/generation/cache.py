"""The keys, values and recurrent states of several sequences that grow by a token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tunekit.batch import Batch
from tunekit.modules.mixing import Mixing
from tunekit.ops.attention import Attend, tree_attention
from tunekit.ops.attention_bias import AttentionBias
from tunekit.ops.backend import Backend
from tunekit.ops.delta_rule import Heads, advance
from tunekit.ops.recurrence import Recur, TreeRecurrence

_GROWTH = 256  # tokens of room added at a time
# cuDNN would plan again for every length of the keys.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Cache:
    """The prompts are a prefix tree with one target each. Here they end together, so all grow at one place."""

    def __init__(self, prompts: Batch, backend: Backend) -> None:
        self._backend = backend
        self._tree = tree_attention(prompts, backend)
        index = torch.arange(len(prompts.tokens))
        paths = [index[(index <= last) & (last < prompts.subtree_end)] for last in prompts.select]
        self._places = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True, padding_side="left").to(backend.device)
        self._length = self._places.shape[1]
        starts = torch.tensor([self._length - len(path) for path in paths])
        self._starts = starts.to(backend.device) if starts.any() else None
        self._layers: list[Tensor] = []  # each [2, sequences, kv_heads, room, head_size]
        self._recurrence = TreeRecurrence(prompts, backend, prompts.select.tolist())
        self._lengths = torch.tensor(list(map(len, paths)), device=backend.device)
        self._states: list[list[Tensor]] = []  # each recurrent layer's last rows and its state

    def fill(self) -> Mixing:
        """For the prompts, in each layer in turn."""
        return Mixing(self._attend_prompts, self._recur_prompts)

    def extend(self) -> Mixing:
        """For one more token of every sequence, in each layer in turn."""
        return Mixing(self._attend_next(), self._recur_next())

    def _recur_prompts(self, x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, heads: Heads) -> Tensor:
        output, states = self._recurrence.run(x, taps, g, beta, heads)
        ago = torch.arange(len(taps) - 1, 0, -1, device=x.device)
        last_rows = x[self._places[:, -ago.clamp_max(self._length)]] * (ago <= self._lengths[:, None])[..., None]
        self._states.append([last_rows, torch.cat(states)])
        return output

    def _recur_next(self) -> Recur:
        layers = iter(self._states)

        def recur(x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, heads: Heads) -> Tensor:
            kept = next(layers)
            window = torch.cat([kept[0], x[:, None]], 1)
            output, state = advance(window, taps, g[:, None], beta[:, None], kept[1], heads, self._backend)
            kept[:] = window[:, 1:], state
            return output[:, 0]

        return recur

    def _attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, attention_bias: AttentionBias | None) -> Tensor:
        self._layers.append(torch.stack([k, v])[:, self._places].transpose(2, 3))
        return self._tree(q, k, v, attention_bias)

    def _attend_next(self) -> Attend:
        self._length += 1
        for number, layer in enumerate(self._layers):
            if self._length > layer.shape[3]:
                self._layers[number] = F.pad(layer, (0, 0, 0, _GROWTH)).contiguous()
        layers, length, mask = iter(self._layers), self._length, None
        if self._starts is not None:
            mask = (torch.arange(length, device=self._starts.device) >= self._starts[:, None])[:, None, None]

        def attend(q: Tensor, k: Tensor, v: Tensor, attention_bias: AttentionBias | None) -> Tensor:
            keys, values = next(layers)[:, :, :, :length]
            keys[:, :, -1], values[:, :, -1] = k, v
            bias = mask
            if attention_bias and attention_bias.slopes is not None:
                bias = attention_bias.slopes.view(1, k.shape[1], -1, 1) * torch.arange(1 - length, 1, device=q.device)
                bias = (bias if mask is None else torch.where(mask, bias, -torch.inf)).to(q.dtype)
            # The heads of a group stand in for queries, so no kernel has to know of grouping.
            with sdpa_kernel(_WITHOUT_CUDNN):
                return F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), keys, values, bias).flatten(1)

        return attend
