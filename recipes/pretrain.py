"""Pretrain from random weights, or go on pretraining a Llama or a Qwen, on one device or many.

    tunekit run pretrain --config tiny_pretrain

The steps are those of every training recipe, and the config's `model`, `checkpointer` and `dataset` make this
pretraining. To edit them, copy `lora_single_device`.
"""

from tunekit.recipes.full_single_device import build

__all__ = ["build"]
