"""Sampling from the same decoder that trains, with a cache of keys and values."""

from tunekit.generation.job import Answers
from tunekit.generation.loading import load_generator
from tunekit.generation.sampling import Sampling

__all__ = ["Answers", "Sampling", "load_generator"]
