"""Reads and writes Hugging Face and PEFT files."""

from tunekit.checkpoint.huggingface import HFCheckpointer

__all__ = ["HFCheckpointer"]
