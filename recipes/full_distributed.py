"""Fine-tune every weight on several devices.

    tunekit run --nproc-per-node 4 full_distributed --config CONFIG

One `build` serves any number of processes. To edit it, copy `lora_single_device`.
"""

from tunekit.recipes.full_single_device import build

__all__ = ["build"]
