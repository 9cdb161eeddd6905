"""Runs jobs in tunekit at its default plan, through its public Python interface: `gpu_tunekit.py JOB ...`."""

import gc
import io
import sys
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_models import ALPHA, RANK
from gpu_results import add_measurement
from job import IGNORE, LEARNING_RATE, WEIGHT_DECAY, Job, StepLog

from tunekit import Example, TokenSequence, Trainer
from tunekit.checkpoint import HFCheckpointer
from tunekit.data import Loader, chat_tokenizer
from tunekit.losses import ChunkedCrossEntropy
from tunekit.models import lora_decoder
from tunekit.parallel import Engine
from tunekit.training import RunFolder


class Timer:
    """The peers' clock, which waits for the device. The trainer's own does not wait for the update."""

    def __init__(self, job: Job) -> None:
        self.job = job

    def on_start(self, trainer: Trainer) -> None:
        if self.job.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.log = StepLog(self.job)

    def on_step(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self.log.record(**{key: metrics[key] for key in ("step", "loss", "grad_norm", "tokens", "computed_tokens")})


def train(job: Job) -> None:
    model = lora_decoder(
        job.model,
        lora_attn_modules=["q_proj", "k_proj", "v_proj", "output_proj"],
        apply_lora_to_mlp=True,
        lora_rank=RANK,
        lora_alpha=ALPHA,
        quantize_base=job.settings["quantised"],
    )
    rows = [Example([TokenSequence(tokens, [each != IGNORE for each in labels])]) for tokens, labels in job.examples()]
    Trainer(
        engine=Engine(model, device=job.device, dtype="bf16"),
        checkpointer=HFCheckpointer(job.model, adapter_checkpoint=Path(job.model, "adapter")),
        tokenizer=chat_tokenizer(job.model),
        data=Loader(rows, job.examples_per_step, max_steps=job.steps, shuffle=False),
        objective=ChunkedCrossEntropy(),
        optimizer=partial(torch.optim.AdamW, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True),
        folder=RunFolder(Path(job.output, "run")),
        hooks=[Timer(job)],
    ).run()


if __name__ == "__main__":
    for job in map(Job.load, sys.argv[1:]):
        said = io.StringIO()  # such as that a kernel was dropped, without which a speed cannot be understood
        try:
            with redirect_stderr(said):
                train(job)
        finally:
            print(said.getvalue(), end="", file=sys.stderr)
        add_measurement(job, messages=" ".join(said.getvalue().split()))
        gc.collect()
        torch.cuda.empty_cache()  # the next plan is made for the memory that is free
