"""What a run will learn and cost, found without loading the weights."""

from tunekit.preflight.hook import Preflight

__all__ = ["Preflight"]
