"""Reads and writes Hugging Face and PEFT files."""

from tunekit.checkpoint.huggingface import HFCheckpointer
from tunekit.checkpoint.random_weights import RandomWeights

__all__ = ["HFCheckpointer", "RandomWeights"]
