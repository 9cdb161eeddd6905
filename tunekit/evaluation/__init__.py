"""Metrics that score generated replies."""

from tunekit.evaluation.metrics import ExactMatch, RankCorrelation, ValidJSON

__all__ = ["ExactMatch", "RankCorrelation", "ValidJSON"]
