"""The recurrence over a prefix tree: a segment starts from its parent's state and last rows, and a root from zeros."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tunekit.batch import Batch, send
from tunekit.ops.backend import Backend
from tunekit.ops.convolution import convolve
from tunekit.ops.delta_rule import Heads, advance
from tunekit.ops.rows import take_rows

CHUNK = 64
_ROUND = 32  # chunks that a GPU takes at once, each with a state of its own

# Takes x [T, channels], the taps, and g and beta [T, values], as `advance` does. Returns [T, values, value size].
Recur = Callable[[Tensor, Tensor, Tensor, Tensor, Heads], Tensor]


class _Piece(NamedTuple):
    level: int  # how many pieces come before it on its path
    start: int
    stop: int


class _Round(NamedTuple):
    """Pieces that run together, since none follows another."""

    sources: list[int]  # the token before each piece; -1 for a root
    lasts: list[int]
    shape: tuple[int, int]  # of the tokens, as the kernel gets them
    bounds: tuple[Tensor, Tensor] | None  # of pieces that lie end to end in one row; on the device and on the CPU


class _Walk(NamedTuple):
    """The rounds, and indices that lay tokens out for them. Index T is a row of zeros."""

    rounds: list[_Round]
    windows: Tensor
    tokens: Tensor
    places: Tensor  # of each token's output


class TreeRecurrence:
    """`batch` is on the CPU. `run` also gives the state after each token of `stops`."""

    def __init__(self, batch: Batch, backend: Backend, stops: Sequence[int] = ()) -> None:
        self._batch, self._backend, self._stops = batch, backend, stops
        self._walk: _Walk | None = None  # planned on first use, since most models have none

    def __call__(self, x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, heads: Heads) -> Tensor:
        return self.run(x, taps, g, beta, heads)[0]

    def run(self, x: Tensor, taps: Tensor, g: Tensor, beta: Tensor, heads: Heads) -> tuple[Tensor, list[Tensor]]:
        before = len(taps) - 1
        self._walk = walk = self._walk or _plan(self._batch, self._backend, self._stops, before)
        shapes = [each.shape for each in walk.rounds]
        windows = _laid_out(x, walk.windows, [(rows, before + length) for rows, length in shapes])
        inputs = zip(windows, _laid_out(g, walk.tokens, shapes), _laid_out(beta, walk.tokens, shapes), strict=True)
        last_use = {source: number for number, each in enumerate(walk.rounds) for source in each.sources}
        last_use |= dict.fromkeys(self._stops, len(walk.rounds))
        states = {-1: g.new_zeros(1, heads.values, heads.key_size, heads.value_size)}
        outputs = []
        for number, (each, (window, decays, rates)) in enumerate(zip(walk.rounds, inputs, strict=True)):
            first = torch.cat([states[key] for key in each.sources]) if each.sources[1:] else states[each.sources[0]]
            arguments = window, taps, decays, rates, first, heads, self._backend
            if each.bounds:  # run again in the backward pass: what the kernel saves must not be narrowed
                output, last = checkpoint(
                    _fused, *arguments, each.bounds, use_reentrant=False, preserve_rng_state=False
                )
            else:
                output, last = advance(*arguments)
            outputs.append(output.flatten(0, 1))
            states |= zip(each.lasts, last.split(1) if each.lasts[1:] else [last], strict=True)
            states = {key: state for key, state in states.items() if last_use.get(key, -1) > number}
        return take_rows(torch.cat(outputs), walk.places), [states[stop] for stop in self._stops]


def _laid_out(x: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = take_rows(F.pad(x, (0, 0, 0, 1)), index).split([rows * length for rows, length in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _plan(batch: Batch, backend: Backend, stops: Sequence[int], before: int) -> _Walk:
    size, segments, fused = len(batch.tokens), batch.segments, backend.kernels.recurrence != "reference"
    parents = np.r_[np.arange(-1, size - 1), -1]  # the last entry lets -1 be its own parent
    for start, _, parent in segments:
        parents[start] = -1 if parent < 0 else segments[parent].start + segments[parent].length - 1
    # A batch of filler alone runs one token, so that every parameter gets its gradient.
    cuts = sorted({0, batch.computed_tokens or 1, *(each.start for each in segments), *(stop + 1 for stop in stops)})
    pieces, levels = [], {-1: -1}
    for first, end in pairwise(cuts):
        for start in range(first, end, step := size if fused else CHUNK):
            stop = min(start + step, end)
            levels[stop - 1] = level = levels[int(parents[start])] + 1
            pieces.append(_Piece(level, start, stop))

    rounds, windows, tokens = [], [], []
    for group in _grouped(pieces, backend):
        own = [np.arange(start, stop) for _, start, stop in group]
        earlier = np.array([[start for _, start, _ in group]])
        for _ in range(before):
            earlier = np.r_[parents[earlier[:1]], earlier]
        seen = [np.r_[rows[:-1], each] for rows, each in zip(earlier.T, own, strict=True)]
        if fused:  # one row, in which each piece's earlier rows count as tokens that change nothing
            ends = torch.tensor([0, *map(len, seen)]).cumsum(0)
            shape, bounds = (1, int(ends[-1])), (send(ends, backend.place), ends)
            windows += [np.full(before, -1), *seen]
            tokens += [np.r_[np.full(before, -1), each] for each in own]
        else:
            shape, bounds = (len(own), max(map(len, own))), None
            windows += [np.r_[each, np.full(before + shape[1] - len(each), -1)] for each in seen]
            tokens += [np.r_[each, np.full(shape[1] - len(each), -1)] for each in own]
        rounds.append(_Round([int(parents[each[0]]) for each in own], [int(each[-1]) for each in own], shape, bounds))
    order, places = np.concatenate(tokens), np.zeros(size + 1, np.int64)  # filler takes any output
    places[order] = np.arange(len(order))
    indices = np.concatenate(windows) % (size + 1), order % (size + 1), places[:size]
    return _Walk(rounds, *(send(torch.from_numpy(each), backend.place) for each in indices))


def _grouped(pieces: list[_Piece], backend: Backend) -> list[list[_Piece]]:
    """A CPU takes a piece at a time, which fits its cache. A GPU pays for each launch, so it takes a level."""
    if not backend.pays_for_launches and backend.kernels.recurrence == "reference":
        return [[each] for each in pieces]
    ordered = sorted(pieces, key=lambda each: (each.level, each.stop - each.start))
    levels = [list(level) for _, level in groupby(ordered, lambda each: each.level)]
    return [level[start : start + _ROUND] for level in levels for start in range(0, len(level), _ROUND)]


def _fused(
    x: Tensor,
    taps: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    heads: Heads,
    backend: Backend,
    bounds: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's kernel.

    On an H100 with Triton before 3.7.1, it refuses this rule's backward pass. Its KDA kernel has a decay for each
    channel of a key, and computes the same rule when those are equal.
    """
    qk, v = convolve(x, taps, backend).split(heads.channels, -1)
    q, k = qk.unflatten(-1, (2, heads.keys, -1)).unbind(2)
    v = v.unflatten(-1, (heads.values, -1))
    if backend.on_meta:  # the library needs values; these results have its shapes, and depend on all its inputs
        return v * ((q * k).sum((2, 3), keepdim=True) + (g * beta)[..., None]).to(v.dtype), state.clone()
    if backend.kernels.recurrence == "fla_kda":
        from fla.ops.kda import chunk_kda as rule

        g = g[..., None].expand(-1, -1, -1, heads.key_size).contiguous()
    else:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as rule
    output, last = rule(
        q,
        k,
        v,
        g=g,
        beta=beta.to(x.dtype),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=bounds[0],
        cu_seqlens_cpu=bounds[1],
    )
    return output, last
