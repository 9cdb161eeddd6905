"""Compares the fast kernels with the portable path on a small batch, before a run relies on them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunekit import world
from tunekit.adapters.swap import adapters
from tunekit.batch import Example, TokenSequence, build_batch
from tunekit.errors import UserError
from tunekit.models.decoder import Decoder
from tunekit.modules.backend import FAST_PATHS, Backend
from tunekit.modules.head import target_log_probs
from tunekit.modules.mixing import tree_mixing
from tunekit.parallel.memory import is_out_of_memory
from tunekit.plan import Recompute
from tunekit.terminal import warn

# Relative error allowed in scores and gradients. A wrong mask or kernel gives errors near 1.
_TOLERANCE = {torch.float32: 0.05, torch.bfloat16: 0.3, torch.float16: 0.3}


def working_backend(model: Decoder, wanted: Backend, recompute: Recompute = "none") -> Backend:
    """`wanted`, less whatever fails or disagrees with plain fp32 products."""
    if not needs_trial(wanted):
        return wanted
    backend = replace(wanted.plain(), compute=torch.float32)
    expected = cache(partial(_probe, model, backend, recompute))

    @cache
    def fault(tried: Backend) -> str | None:
        try:
            pairs = zip(expected(), _probe(model, tried, recompute), strict=True)
            error = max(float(((got - true).norm() / true.norm()).nan_to_num(nan=1.0)) for true, got in pairs)
        except Exception as failure:  # compilers and drivers raise all sorts
            if is_out_of_memory(failure):
                return None  # that says nothing against it, and the engine handles it
            return f"failed ({type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]})"
        return None if error <= _TOLERANCE[tried.compute] else f"disagrees with the portable path by {error:.0%}"

    if wanted == backend or not fault(wanted):
        return wanted
    # One at a time, so that only the faulty ones are lost.
    for field, name in ({"compute": "16-bit products"} | FAST_PATHS).items():
        if (faster := _changed(backend, {field: getattr(wanted, field)})) != backend and (reason := fault(faster)):
            warn(f"A trial batch on {backend.device} {reason}. Going on without {name}.")
        else:
            backend = faster
    return backend


def needs_trial(backend: Backend) -> bool:
    return backend.device.type != "cpu" or backend != backend.plain()


def agreed(backend: Backend) -> Backend:
    """What works in every process. Those of a split model exchange tensors, whose shapes and formats follow from it."""
    each = world.gathered(backend)
    if len({one.weights for one in each}) > 1:
        raise UserError("The processes differ in dtype, but they share one model. Set the same dtype on every machine.")
    compute = torch.float32 if any(one.compute != backend.compute for one in each) else backend.compute
    return _changed(
        backend, {name: all(getattr(one, name) for one in each) for name in FAST_PATHS} | {"compute": compute}
    )


def _changed(backend: Backend, fields: Mapping[str, Any]) -> Backend:
    return replace(backend, **fields)


def trial_examples(vocab_size: int) -> list[Example]:
    """A tree with a shared prefix, a second root and filler, across several kernel blocks."""
    ids = np.random.RandomState(0).randint(min(vocab_size, 2000), size=(4, 140))
    rows = [np.r_[ids[0], ids[1, :70]], np.r_[ids[0], ids[2, :90]], ids[3, :50]]
    return [Example([TokenSequence(row, np.arange(len(row)) >= len(row) - 40)]) for row in rows]


def _probe(model: Decoder, backend: Backend, recompute: Recompute) -> list[Tensor]:
    """Scores and gradients, at two sizes and once without gradients: a compiler builds other code for each."""
    examples, results, was_training = trial_examples(model.spec.vocab_size), [], model.training
    # A gradient from every layer, yet a small one.
    watched = [layer.lora_B for layer in adapters(model).values()] or [
        each for each in model.parameters() if each.requires_grad and each.ndim == 1
    ]
    watched = [each for each in watched if each.requires_grad and not each.is_meta]  # none, if it is only evaluated
    try:
        model.eval()  # no dropout
        for part, with_gradients in ((examples, bool(watched)), (examples[:1], bool(watched)), (examples[:1], False)):
            batch = build_batch(part, multiple=backend.multiple)
            mixing = tree_mixing(batch, backend)
            with torch.set_grad_enabled(with_gradients):
                scores = model(batch.to(backend.device), mixing, target_log_probs, backend, recompute)
            results.append(scores.detach())
            if with_gradients:
                gradients = torch.autograd.grad(scores.sum(), watched)
                results.append(torch.cat([each.flatten() for each in gradients]))
    finally:
        model.train(was_training)
    return results
