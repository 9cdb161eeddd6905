"""Runs one job with PEFT: under one of TRL's trainers (`trl JOB`) or transformers' own (`peft JOB`)."""

import sys
from typing import Any

import torch
import transformers
from job import ALPHA, IGNORE, LEARNING_RATE, RANK, WEIGHT_DECAY, Job, StepLog
from peft import LoraConfig, get_peft_model


class Timer(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self.log = StepLog(job)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs:  # the closing summary has none
            self.log.record(state.global_step, float(logs["loss"]))


def pair(chosen: dict[str, list[int]], rejected: dict[str, list[int]]) -> dict[str, list[int]]:
    start = next(index for index, label in enumerate(chosen["labels"]) if label != IGNORE)
    replies = [[label for label in each["labels"] if label != IGNORE] for each in (chosen, rejected)]
    return {"prompt_ids": chosen["input_ids"][:start], "chosen_ids": replies[0], "rejected_ids": replies[1]}


def train(peer: str, job: Job) -> None:
    settings = job.settings
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job.model,
        dtype=torch.bfloat16 if settings["dtype"] == "bf16" else torch.float32,
        attn_implementation=settings["attention"],
    )
    model.config.use_cache = False
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    targets += ["in_proj_qkv", "in_proj_z", "out_proj"]  # of Qwen3.5's recurrent layers
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, lora_dropout=0.0, target_modules=targets, task_type="CAUSAL_LM")
    rows = [{"input_ids": tokens, "labels": labels} for tokens, labels in job.examples()]
    arguments = {
        "output_dir": job.output,
        "use_cpu": job.device == "cpu",
        "per_device_train_batch_size": settings["batch_size"],
        "gradient_accumulation_steps": job.examples_per_step // settings["batch_size"],
        "max_steps": job.steps,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": 0.0,
        "bf16": settings["dtype"] == "bf16" and settings["autocast"],
        "gradient_checkpointing": False,
        "torch_compile": settings["compile"],
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if job.dpo:
        from datasets import Dataset
        from trl import DPOConfig, DPOTrainer

        class OnTokenIds(DPOTrainer):
            def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
                return dataset

        pairs = Dataset.from_list([pair(*rows[start : start + 2]) for start in range(0, len(rows), 2)])
        config = DPOConfig(**arguments, max_length=None)
        trainer = OnTokenIds(model, args=config, train_dataset=pairs, processing_class=tokenizer, peft_config=lora)
    elif peer == "trl":
        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**arguments, max_length=None, padding_free=settings["padding_free"])
        trainer = SFTTrainer(
            model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
        )
    else:
        flatten, pad = transformers.DataCollatorWithFlattening(), transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(
            get_peft_model(model, lora),
            transformers.TrainingArguments(**arguments),
            data_collator=flatten if settings["padding_free"] else pad,
            train_dataset=rows,
        )
    trainer.add_callback(Timer(job))
    trainer.train()


if __name__ == "__main__":
    train(sys.argv[1], Job.load(sys.argv[2]))
