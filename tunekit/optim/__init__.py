"""Learning-rate schedules."""

from tunekit.optim.schedules import cosine_with_warmup

__all__ = ["cosine_with_warmup"]
