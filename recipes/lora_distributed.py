"""Fine-tune with LoRA on several devices.

    tunekit run --nproc-per-node 4 lora_distributed --config CONFIG

One `build` serves any number of processes. To edit it, copy `lora_single_device`.
"""

from tunekit.recipes.lora_single_device import build

__all__ = ["build"]
