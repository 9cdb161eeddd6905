"""Objectives: what a config's `loss` names."""

from tunekit.losses.objective import ChunkedCrossEntropy, Objective

__all__ = ["ChunkedCrossEntropy", "Objective"]
