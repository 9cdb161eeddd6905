"""One decoder for the Llama and Qwen families."""

from tunekit.models.builders import lora_decoder

__all__ = ["lora_decoder"]
