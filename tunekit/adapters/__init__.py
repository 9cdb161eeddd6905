"""Adapters, as a swap of linear layers. They are internal: `tunekit.models.lora_decoder` adds them."""

__all__: list[str] = []
