"""One chunk of Gated DeltaNet's recurrence, as fp32 matrix products.

A causal convolution and SiLU give each token's q, k and v, and q and k are scaled to unit length. Then, token by token,
a head's state S [key size, value size] decays by exp(g), moves by beta towards recalling v for k, and is read with q:

    S = exp(g) S;   u = beta (v - k S);   S = S + k' u;   output = q S / sqrt(key size)

Within a chunk the updates u depend on one another through a triangular system, which is solved for all of them at once.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunekit.ops.backend import Backend
from tunekit.ops.convolution import convolve_by_hand

_EPS = 1e-6
_FORGOTTEN = -30  # a decay below exp of this is zero; otherwise subnormal numbers arise, on which a CPU is very slow


class Heads(NamedTuple):
    """Each key head serves `values // keys` neighbouring value heads."""

    keys: int
    values: int
    key_size: int
    value_size: int

    @property
    def channels(self) -> tuple[int, int]:
        """Of q and k together, and of v."""
        return 2 * self.keys * self.key_size, self.values * self.value_size


def advance(
    x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, state: Tensor, heads: Heads, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The outputs [n, tokens, values, value size] of n chunks, and their states [n, values, key size, value size].

    `x` [n, window - 1 + tokens, channels] starts with the rows before each chunk. `taps` [window, channels] are the
    convolution's. `g` and `beta` are [n, tokens, values]; a token for which both are zero leaves the state as it is.
    """
    output, state = _Advance.apply(x, taps, g, beta, state, heads, backend)
    return output, state


class _Chunk:
    """What both passes need. Tensors are [n x values, ...], and q's rows lie above k's so one product serves both."""

    def __init__(
        self, x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, state: Tensor, heads: Heads, backend: Backend
    ) -> None:
        n, tokens, _ = g.shape
        convolved, self.back_through_convolution = convolve_by_hand(x, taps, torch.float32, backend)
        qk, v = convolved.split(heads.channels, -1)
        qk = qk.view(n, tokens, 2, heads.keys, 1, -1).permute(0, 3, 4, 2, 1, 5)
        self.inverse_length = torch.linalg.vector_norm(qk, dim=-1, keepdim=True).square_().add_(_EPS).rsqrt_()
        self.unit = qk.new_empty(n, heads.keys, heads.values // heads.keys, 2, tokens, heads.key_size)
        torch.mul(qk.expand(self.unit.shape), self.inverse_length, out=self.unit)
        self.qk = self.unit.view(n * heads.values, 2 * tokens, -1)
        self.k = self.qk[:, tokens:]
        self.v = _by_head(v.view(n, tokens, heads.values, -1))
        self.beta, self.state = _by_head(beta[..., None]), state.flatten(0, 1)

        g = _by_head(g[..., None])
        self.from_start = _decay(g.cumsum(1))
        # Summed for each pair of tokens: a difference of two long sums would lose its digits.
        self.between = _decay(g.expand(-1, -1, tokens).tril(-1).cumsum_(1)).tril_()
        self.to_end = self.between[:, -1, :, None]
        self.pairs = self.qk @ self.k.mT
        q_k, k_k = self.pairs.split(tokens, 1)
        self.reads, self.k_k = q_k * self.between, k_k
        identity = torch.eye(tokens, device=x.device).expand_as(k_k)
        # Decay only rescales rows and columns, so it is applied after solving.
        solved = torch.linalg.solve_triangular(k_k * self.beta, identity, upper=False, unitriangular=True)
        self.solved = solved * self.between

    def updates(self, recalled: Tensor) -> tuple[Tensor, Tensor]:
        """What the first state lacks of each v, and each token's u. `recalled` is `k @ state`."""
        lacking = torch.addcmul(self.v, recalled, self.from_start, value=-1)
        return lacking, (self.solved * self.beta.mT) @ lacking


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _by_token(x: Tensor, n: int) -> Tensor:
    return x.unflatten(0, (n, -1)).transpose(1, 2)


def _decay(logarithm: Tensor) -> Tensor:
    return torch.threshold_(logarithm.clamp_min(_FORGOTTEN - 1).exp_(), torch.e**_FORGOTTEN, 0)


class _Advance(torch.autograd.Function):
    """Saves only its inputs. The rest is computed again, while it fits a CPU's cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, state: Tensor, heads: Heads, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, taps, g, beta, state)
        ctx.heads, ctx.backend = heads, backend
        ctx.set_materialize_grads(False)
        chunk, scale = _Chunk(x, taps, g, beta, state, heads, backend), heads.key_size**-0.5
        read, recalled = (chunk.qk @ chunk.state).chunk(2, 1)
        _, updates = chunk.updates(recalled)
        output = (read * chunk.from_start).baddbmm_(chunk.reads, updates, beta=scale, alpha=scale)
        last = (chunk.state * chunk.from_start[:, -1:]).baddbmm_(chunk.k.mT, updates.mul_(chunk.to_end))
        return _by_token(output, len(x)).to(x.dtype, memory_format=torch.contiguous_format), last.view(state.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_last: Tensor | None) -> tuple[Tensor | None, ...]:
        x, taps, g, beta, state = ctx.saved_tensors
        heads, (n, tokens, _) = ctx.heads, g.shape
        chunk = _Chunk(x, taps, g, beta, state, heads, ctx.backend)
        lacking, updates = chunk.updates(chunk.k @ chunk.state)

        upstream = updates.new_empty(len(updates), 2 * tokens, heads.value_size)  # of the rows of q, then of k
        of_q, of_k = upstream.split(tokens, 1)
        _by_token(of_q, n).copy_(grad_output).mul_(heads.key_size**-0.5)
        grad_updates = chunk.reads.mT @ of_q
        if grad_last is not None:
            grad_last = grad_last.flatten(0, 1)
            grad_updates.addcmul_(chunk.k @ grad_last, chunk.to_end)
        grad_scaled = chunk.solved.mT @ grad_updates  # of beta x lacking
        torch.neg(grad_scaled, out=of_k)
        grad_pairs = (upstream @ updates.mT).unflatten(1, (2, tokens)).mul_(chunk.between[:, None])
        grad_k_k = grad_pairs[:, 1].tril_(-1)
        grad_beta = torch.linalg.vecdot(grad_scaled, lacking) + torch.linalg.vecdot(grad_k_k, chunk.k_k)
        grad_k_k.mul_(chunk.beta)
        grad_v, grad_pairs = grad_scaled.mul_(chunk.beta), grad_pairs.flatten(1, 2)
        of_q.mul_(chunk.from_start)
        of_k.mul_(chunk.from_start * chunk.beta)

        # A token's decay shrinks each write before it, as read from it onward. The first state is the earliest write,
        # and the last state the latest read. Summed so, no large terms cancel where a state is forgotten at once.
        grad_qk, grad_written = upstream @ chunk.state.mT, grad_pairs.mT @ chunk.qk
        grad_state = chunk.qk.mT @ upstream
        of_pairs = torch.cat(
            [torch.linalg.vecdot(grad_qk, chunk.qk)[..., None], (grad_pairs * chunk.pairs)[..., :-1]], 2
        )
        grad_g = of_pairs.unflatten(1, (2, tokens)).sum(1).cumsum_(2).tril_().sum(1)
        if grad_last is not None:
            grad_kept = updates.mul_(chunk.to_end) @ grad_last.mT
            grad_written += grad_kept
            grad_state.addcmul_(grad_last, chunk.from_start[:, -1:])
            of_first = _dot(grad_last, chunk.state) * chunk.from_start[:, -1]
            grad_g += torch.cat([of_first, torch.linalg.vecdot(grad_kept, chunk.k)[:, :-1]], 1).cumsum_(1)
        grad_qk.baddbmm_(grad_pairs, chunk.k)[:, tokens:] += grad_written
        along = torch.linalg.vecdot(grad_qk, chunk.qk)  # which the scaling to unit length removes

        grad = updates.new_empty(n, tokens, sum(heads.channels))
        grad_raw, grad_raw_v = grad.split(heads.channels, -1)
        grad_unit = grad_qk.addcmul_(chunk.qk, along[..., None], value=-1).view(chunk.unit.shape)
        grad_unit = grad_unit if heads.keys == heads.values else grad_unit.sum(2, keepdim=True)
        grad_raw = grad_raw.view(n, tokens, 2, heads.keys, 1, -1).permute(0, 3, 4, 2, 1, 5)
        torch.mul(grad_unit, chunk.inverse_length, out=grad_raw)
        grad_raw_v.view(n, tokens, heads.values, -1).copy_(_by_token(grad_v, n))
        grad_x, grad_taps = chunk.back_through_convolution(grad, ctx.needs_input_grad[1])
        grad_g, grad_beta = _by_token(grad_g, n), _by_token(grad_beta, n)
        return grad_x.to(x.dtype), grad_taps, grad_g, grad_beta, grad_state.view(state.shape), None, None


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2))[:, None]
