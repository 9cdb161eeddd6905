"""Train on preference pairs, with LoRA or in full, on one device or many.

    tunekit run dpo --config qwen2_5_3b_dpo

The steps are those of `lora_single_device`. The config's `loss` picks the method.
"""

from tunekit.recipes import lora_single_device

from tunekit import Config, Trainer, UserError, instantiate
from tunekit.models import full_decoder
from tunekit.parallel import Reference

DEFAULTS = {
    "loss": {"_component_": "tunekit.losses.DPO"},
    "ref_checkpointer": None,  # the reference's weights; null is the model that the run starts from
}


def build(cfg: Config) -> Trainer:
    objective, checkpointer = instantiate(cfg.loss), instantiate(cfg.ref_checkpointer)
    if not getattr(objective, "paired", False):
        raise UserError("The recipe dpo needs a loss on pairs. Set loss=tunekit.losses.DPO, or IPO, SimPO or ORPO.")
    reference = checkpointer and Reference(full_decoder(checkpointer.source), checkpointer)
    return lora_single_device.build(cfg, objective=objective, reference=reference)
