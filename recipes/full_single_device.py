"""Fine-tune every weight on one device.

The steps are those of `lora_single_device`, and the config's `model` decides what is trained. To edit them, copy that
recipe.
"""

from tunekit.recipes import lora_single_device

from tunekit import Config, Trainer, UserError


def build(cfg: Config) -> Trainer:
    trainer = lora_single_device.build(cfg)
    if any(".lora_" in name for name, _ in trainer.model.named_parameters()):
        raise UserError(
            "This config's model has LoRA adapters, so only those would be trained. Run it with lora_single_device, "
            "or start from a config such as qwen2_5_0_5b_full."
        )
    return trainer
