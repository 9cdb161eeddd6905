"""Learning-rate schedules."""

from tunekit.optim.schedules import constant_with_warmup, cosine_with_warmup, linear_with_warmup

__all__ = ["constant_with_warmup", "cosine_with_warmup", "linear_with_warmup"]
