"""Train a model to follow a frozen teacher, with LoRA or in full, on one device or many.

    tunekit run distill --config qwen2_5_0_5b_distill

The steps are those of `lora_single_device`.
"""

from tunekit.recipes import lora_single_device

from tunekit import Config, Trainer, UserError, instantiate
from tunekit.losses import ChunkedCrossEntropy, Distillation
from tunekit.parallel import Reference

DEFAULTS = {
    "teacher_model": None,
    "teacher_checkpointer": None,
    "kd_loss": {"_component_": "tunekit.losses.ForwardKL"},
    "kd_ratio": 0.5,  # its share of the loss; the rest is cross-entropy
}


def build(cfg: Config) -> Trainer:
    if not (cfg.teacher_model and cfg.teacher_checkpointer):
        raise UserError("Set teacher_model and teacher_checkpointer, as `tunekit cat qwen2_5_0_5b_distill` shows.")
    if type(instantiate(cfg.loss)) is not ChunkedCrossEntropy:
        raise UserError("The recipe distill mixes kd_loss with cross-entropy, so it takes no other loss. Remove it.")
    teacher = Reference(instantiate(cfg.teacher_model), instantiate(cfg.teacher_checkpointer))
    objective = Distillation(instantiate(cfg.kd_loss), cfg.kd_ratio)
    return lora_single_device.build(cfg, objective=objective, reference=teacher)
