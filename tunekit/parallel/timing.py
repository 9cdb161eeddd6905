"""Estimates how long a training step takes, from traced layers and the device's rates."""

from collections.abc import Sequence
from typing import NamedTuple

from tunekit.batch import Batch
from tunekit.models.decoder import Decoder
from tunekit.ops.backend import Backend
from tunekit.ops.rates import Rates
from tunekit.parallel.layer_trace import ROW, LayerPass, LayerTrace, Line, trace_layers
from tunekit.parallel.mesh import Mesh
from tunekit.plan import Recompute

LAUNCH_SECONDS = 20e-6  # of Python and dispatch, for each launch
_HOST_LINK = 20e9  # bytes a second between a GPU and the host
_ATTENTION_SHARE = {
    "flash": 0.5,
    "flex": 0.4,
    "efficient": 0.3,
    "shifted": 0.6,
    "reference": 0.4,
}  # of the product rate
# Of a CPU's best rates, what a step sustains. Fitted to runs of SmolLM2-135M.
_CPU_SHARES = Rates(flops=0.72, bandwidth=0.6)
_OPTIMIZER_BYTES = 40  # moved for each trained value: its gradient's norm, and AdamW's update


class Passes(NamedTuple):
    """A model's passes over each micro-batch."""

    model: Decoder
    trains: bool  # or only runs forward
    recompute: Recompute = "none"


def step_seconds(
    passes: Sequence[Passes], batches: Sequence[Batch], backend: Backend, mesh: Mesh, rates: Rates
) -> float:
    """For one rank's micro-batches. What ranks send each other is left out."""
    if backend.device.type == "cpu":
        rates = Rates(rates.flops * _CPU_SHARES.flops, rates.bandwidth * _CPU_SHARES.bandwidth)
    each = [sum(_pass_seconds(one, batch, backend, mesh, rates) for one in passes) for batch in batches]
    trained = sum(value.numel() for value in passes[0].model.parameters() if value.requires_grad)
    update = _OPTIMIZER_BYTES * trained / (mesh.shard * mesh.tensor) / rates.bandwidth
    return (sum(each) + (mesh.pipeline - 1) * max(each, default=0) + update) / mesh.pipeline


def layer_seconds(traces: Sequence[LayerTrace], rates: Rates, *, backward: bool = True) -> Line:
    """The device's time in all layers."""

    def seconds(one: LayerPass) -> float:
        return sum(each.seconds(rates) for each in one.forward + one.backward * backward)

    return _over_layers(traces, [each.fit(seconds) for each in traces])


def offload_seconds(traces: Sequence[LayerTrace]) -> Line:
    """For all that the layers keep to go to the host and back."""
    return _over_layers(traces, [each.fit(lambda one: 2 * one.kept / _HOST_LINK) for each in traces])


def _over_layers(traces: Sequence[LayerTrace], lines: Sequence[Line]) -> Line:
    pairs = list(zip(traces, lines, strict=True))
    return Line(*(sum(trace.layers * line[part] for trace, line in pairs) for part in range(2)))


def _pass_seconds(passes: Passes, batch: Batch, backend: Backend, mesh: Mesh, rates: Rates) -> float:
    (model, trains, recompute), tokens, scored = passes, len(batch.tokens), len(batch.head_select)
    spec, traces = model.spec, trace_layers(model, backend, recompute, mesh.tensor)
    # About two thirds of the last layer run only on the rows that the head needs.
    layers = layer_seconds(traces, rates, backward=trains).at(tokens - (tokens - scored) * 2 / 3 / spec.layers)

    # A pair of tokens takes two products forward and five backward.
    pairs, attending = (
        float(batch.positions.sum()),
        spec.layers - len(spec.recurrence.layers if spec.recurrence else ()),
    )
    if backend.kernels.attention in (
        "reference",
        "shifted",
    ):  # whose work on rows of the traced length is counted already
        pairs = max(0.0, pairs - tokens * ROW / 2)
    products = 2 + trains * (5 + 2 * (recompute != "none"))
    flops = 2 * products * pairs * attending * spec.heads * spec.head_size
    attention = flops / (rates.flops * _ATTENTION_SHARE[backend.kernels.attention])

    products = 1 + trains * (1 + 2 * model.lm_head.weight.requires_grad)
    per_logit = (
        2 * products * spec.width / rates.flops + (4 if backend.kernels.head == "triton" else 12) / rates.bandwidth
    )
    device = layers + (attention + scored * spec.vocab_size * per_logit) / mesh.tensor

    if backend.offload and trains:
        device = max(device, offload_seconds(traces).at(tokens))
    launches = _over_layers(traces, [each.fit(lambda one: len(one.forward + one.backward * trains)) for each in traces])
    host = launches.at(tokens) * LAUNCH_SECONDS
    # A GPU works while the host launches.
    return device + host if backend.device.type == "cpu" else max(device, host)
