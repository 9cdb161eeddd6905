"""Optimizers and learning-rate schedules."""

from tunekit.optim.lion import LionW
from tunekit.optim.schedules import constant_with_warmup, cosine_with_warmup, linear_with_warmup, olmo_cosine

__all__ = ["LionW", "constant_with_warmup", "cosine_with_warmup", "linear_with_warmup", "olmo_cosine"]
