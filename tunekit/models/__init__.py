"""One decoder for the Llama and Qwen families."""

from tunekit.models.builders import full_decoder, lora_decoder, new_decoder

__all__ = ["full_decoder", "lora_decoder", "new_decoder"]
