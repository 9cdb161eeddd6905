"""Runs a step on the hardware: the memory estimate, the choice of a plan, and the engine."""

from tunekit.parallel.engine import Engine

__all__ = ["Engine"]
