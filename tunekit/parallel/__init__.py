"""Runs a step on the hardware: the memory estimate, the choice of a plan, and the engine."""

from tunekit.parallel.engine import Engine
from tunekit.parallel.reference import Reference

__all__ = ["Engine", "Reference"]
