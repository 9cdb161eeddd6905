"""Runs steps on the hardware. An `Engine` describes how, resolves to a `ResolvedPlan`, and loads as a `Runner`."""

from tunekit.parallel.engine import Engine, Reference

__all__ = ["Engine", "Reference"]
