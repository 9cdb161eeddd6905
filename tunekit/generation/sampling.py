"""Picks the next token from logits."""

from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from tunekit.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """A temperature of 0 is greedy. Then `top_k` applies, then `top_p`."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens": (_is_count(self.max_new_tokens), "a whole number above 0"),
            "temperature": (isinstance(self.temperature, Real) and self.temperature >= 0, "0 or more"),
            "top_k": (self.top_k is None or _is_count(self.top_k), "a whole number above 0"),
            "top_p": (self.top_p is None or (isinstance(self.top_p, Real) and 0 < self.top_p <= 1), "in (0, 1]"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise UserError(f"{name} cannot be {getattr(self, name)!r}: it must be {rule}.")
        if not self.temperature and (self.top_k, self.top_p) != (None, None):
            raise UserError("top_k and top_p have no effect at temperature 0, which is greedy. Set a temperature.")

    def pick(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """One token for each row of [n, vocabulary]."""
        if not self.temperature:
            return logits.argmax(-1)
        scores, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        probabilities = ((scores - scores[:, :1]) / self.temperature).softmax(-1)
        if self.top_p is not None:
            probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < self.top_p)
        return tokens.gather(1, torch.multinomial(probabilities, 1, generator=generator))[:, 0]


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0
