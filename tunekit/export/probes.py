"""Probe chats, and how far a runtime's predictions on them lie from the trained model's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tunekit.adapters.swap import adapters, adapters_fixed, adapters_off
from tunekit.batch import Example, TokenSequence, build_batch
from tunekit.data.chats.template import Message
from tunekit.errors import UserError
from tunekit.generation.loading import Trained
from tunekit.modules.mixing import tree_mixing
from tunekit.terminal import console, warn

TOP = 20  # tokens compared at each position
# Digits, accents, runs of spaces and several turns are where tokenizers and templates go wrong.
_CHATS = (
    (["Set the café's oven to 185 degrees at 10:45."], "The oven will be at 185 degrees by 10:45."),
    (["Hello!", "Hi. How can I help?", "Finish this:\n\ndef add(a, b):\n    return"], "It ends with `a + b`, the sum."),
)
_NOTICEABLE = 1e-3  # an effect below this is within fp32's rounding


@dataclass(frozen=True)
class Probe:
    """A prompt, and a fixed reply whose every token is predicted. Without a chat template, `messages` is None."""

    messages: list[Message] | None
    text: str
    prompt: list[int]
    reply: list[int]
    trained: Tensor  # log-probabilities, [reply tokens, vocabulary]
    base: Tensor | None  # the same with the adapter off


class Reading(NamedTuple):
    """A runtime's own ids for a probe's prompt, and its likeliest tokens at each position of the reply."""

    prompt: list[int]
    tokens: Tensor
    log_probs: Tensor

    @classmethod
    def of_logits(cls, prompt: list[int], logits: Tensor) -> "Reading":
        best = logits.float().log_softmax(-1).topk(TOP)
        return cls(prompt, best.indices, best.values)


def make_probes(trained: Trained) -> list[Probe]:
    tokenizer = trained.tokenizer.dated(date.today())  # as the runtimes' templates print it
    vocabulary, probes = tokenizer.vocabulary, []
    for turns, answer in _CHATS:
        messages: list[Message] | None = None
        if tokenizer.end_of_turn is None:
            text, opening = "\n".join(turns), vocabulary.opening
        else:
            messages = [{"role": "system", "content": trained.system_prompt}] if trained.system_prompt else []
            messages += [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
            text, opening = tokenizer.template.render(messages, prompt=True), []
        prompt, reply = (each.ids for each in vocabulary.encode([text, answer]))
        prompt, base = opening + prompt, None
        if adapters(trained.model):
            with adapters_off(trained.model):
                base = _log_probs(trained, prompt, reply)
        probes.append(Probe(messages, text, prompt, reply, _log_probs(trained, prompt, reply), base))
    return probes


def compare(
    probes: Sequence[Probe], readings: Sequence[Reading], runtime: str, tolerance: float
) -> dict[str, float | None]:
    """The gap and the adapter's effect: mean differences of log-probability, on the runtime's likeliest tokens."""
    failed = f"The export failed its check in {runtime}, so it was not kept"
    for probe, reading in zip(probes, readings, strict=True):
        if reading.prompt != probe.prompt:
            raise UserError(
                f"{failed}: its tokenizer or chat template gives other ids than in training. For {probe.text!r} "
                f"it gives {reading.prompt}, not {probe.prompt}. Update the runtime, or try another format."
            )

    def on_its_tokens(tables: list[Tensor]) -> Tensor:
        return torch.cat(tables).gather(1, torch.cat([each.tokens for each in readings]))

    exported, trained = torch.cat([each.log_probs for each in readings]), on_its_tokens([p.trained for p in probes])
    gap, effect = _distance(exported, trained), None
    figures = f"log-probabilities differ from the trained model's by {gap:.2g} (limit {tolerance:g})"
    if bases := [probe.base for probe in probes if probe.base is not None]:
        effect = _distance(trained, base := on_its_tokens(bases))
        figures += f"; the adapter moves them by {effect:.2g}"
        if effect > _NOTICEABLE and _distance(exported, base) < gap / 2:
            raise UserError(f"{failed}: it behaves as the base model, without the adapter. Try a wider dtype.")
    if not gap <= tolerance:
        raise UserError(f"{failed}: {figures}. Try a wider dtype.")
    console.print(f"Verified in {runtime}: token ids agree, and {figures}.")
    if effect is not None and gap > max(effect, _NOTICEABLE):
        warn("Rounding changes this model more than its training did. A wider dtype keeps more of the adapter.")
    return {"gap": gap, "adapter_effect": effect}


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())


@torch.no_grad()
def _log_probs(trained: Trained, prompt: list[int], reply: list[int]) -> Tensor:
    """With fp32 products, so that the gap is the export's rounding and not the reference's."""
    backend = replace(trained.backend.plain(), compute=torch.float32)
    sequence = TokenSequence(np.array(prompt + reply), np.arange(len(prompt + reply)) >= len(prompt))
    batch = build_batch([Example([sequence])], multiple=backend.multiple)
    mixing = tree_mixing(batch, backend)
    with adapters_fixed(trained.model):
        scores: Tensor = trained.model.eval()(batch.to(backend.device), mixing, _log_softmax, backend, "none")
    return scores.cpu()


def _log_softmax(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.log_softmax(-1)
