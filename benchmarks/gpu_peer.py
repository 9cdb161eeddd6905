"""Runs jobs on one model in transformers + PEFT at their best: `gpu_peer.py JOB ...`.

The loop is a bare one, on batches that already lie on the device. transformers' Trainer would only add to its time,
and this way one loaded model serves every trial and workload.
"""

import gc
import sys
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from gpu_results import add_measurement
from job import IGNORE, LEARNING_RATE, WEIGHT_DECAY, Job, StepLog
from peft import PeftModel
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

Rows = list[tuple[list[int], list[int]]]
Batch = dict[str, Any]
_PADDED = "sdpa", "cudnn"  # with any other attention, a micro-batch is one row without padding
_FLASH_PACKAGES = {"flash_attention_3": "flash_attn_interface", "flash_attention_2": "flash_attn"}


@dataclass(frozen=True)
class Settings:
    attention: str
    batch_size: int
    checkpointing: bool = False
    fused_head: bool = False  # Liger's, which saves memory but whose small chunks can cost time


def varlen_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """The FlashAttention-2 that torch ships, so that padding-free rows are fast without the flash-attn package.

    Through SDPA, transformers would give such a row a dense mask, and compute all that it hides.
    """
    starts, longest = batch["cu_seq_lens_q"], batch["max_length_q"]
    if query.device.type == "cpu":  # a rehearsal
        rows = ([each[:, :, a:b] for each in (query, key, value)] for a, b in pairwise(starts.tolist()))
        parts = [F.scaled_dot_product_attention(*row, is_causal=True, scale=scaling, enable_gqa=True) for row in rows]
        return torch.cat(parts, dim=2).transpose(1, 2), None
    # The operator under torch's varlen_attn, whose own arguments change from release to release.
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    output, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, starts, starts, longest, longest, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scaling
    )
    return output.unsqueeze(0), None


transformers.AttentionInterface.register("varlen", varlen_attention)


def collate(rows: Rows, settings: Settings, device: str) -> Batch:
    if settings.attention in _PADDED:  # on the right, where causal attention needs no mask and keeps its fastest kernel
        tokens, labels = ([torch.tensor(each) for each in column] for column in zip(*rows, strict=True))
        batch = {"input_ids": pad_sequence(tokens, True, 0), "labels": pad_sequence(labels, True, IGNORE)}
    else:
        flatten = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        batch = flatten([{"input_ids": tokens, "labels": labels} for tokens, labels in rows])
    # The head runs only where some row has a target.
    targets = batch["labels"][:, 1:]
    batch["logits_to_keep"] = (targets != IGNORE).any(0).nonzero().flatten()
    batch["labels"] = batch["shift_labels"] = targets[:, batch["logits_to_keep"]].contiguous()
    return {key: each.to(device) if isinstance(each, Tensor) else each for key, each in batch.items()}


def cut(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def token_count(rows: Rows) -> int:
    return sum(len(tokens) for tokens, _ in rows)


class Peer:
    def __init__(self, job: Job) -> None:
        self.device, self.liger = job.device, job.settings["trainer"] == "liger"
        loader, options = transformers.AutoModelForCausalLM, {"dtype": torch.bfloat16, "device_map": job.device}
        if self.liger:
            from liger_kernel.transformers import AutoLigerKernelForCausalLM as loader
        if job.settings["quantised"]:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
        self.base = loader.from_pretrained(job.model, **options)
        adapter = str(Path(job.model, "adapter"))
        self.model = PeftModel.from_pretrained(self.base, adapter, is_trainable=True, autocast_adapter_dtype=False)
        self.model.train()
        self.checkpointing = False
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        for each in self.trained:  # beside 4-bit weights, some releases of PEFT make them fp32 all the same
            each.data = each.data.bfloat16()
        self.first_values = [each.detach().to("cpu", copy=True) for each in self.trained]

    def prepare(self, settings: Settings) -> None:
        """Nothing is left of the trial or the job before."""
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        for each, value in zip(self.trained, self.first_values, strict=True):
            each.data.copy_(value)
        self.base.set_attn_implementation("sdpa" if settings.attention == "cudnn" else settings.attention)
        if settings.checkpointing:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})
        elif self.checkpointing:
            self.base.gradient_checkpointing_disable()
        self.checkpointing = settings.checkpointing

    def backward(self, batches: list[Batch], targets: int, settings: Settings) -> float:
        """Adds to the gradients, waits for the device, and returns the loss."""
        head = {"skip_logits": settings.fused_head} if self.liger else {}
        total = torch.zeros((), device=self.device)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if settings.attention == "cudnn" else nullcontext():
            for batch in batches:
                loss = self.model(**batch, **head, num_items_in_batch=targets, use_cache=False).loss
                loss.backward()
                total += loss.detach()
        return float(total)

    def trial(self, rows: Rows, settings: Settings) -> float:
        """Tokens/s on two micro-batches. The job's fullest one warms up, so that what passes also fits."""
        self.prepare(settings)
        groups = cut(rows, settings.batch_size)
        fullest, *timed = (collate(each, settings, self.device) for each in [max(groups, key=token_count), *groups[:2]])
        self.backward([fullest], 1, settings)
        start = time.perf_counter()
        self.backward(timed, 1, settings)
        return sum(map(token_count, groups[:2])) / (time.perf_counter() - start)

    def train(self, job: Job, settings: Settings) -> None:
        self.prepare(settings)
        optimizer = torch.optim.AdamW(self.trained, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        steps = []
        for rows in cut(job.examples(), job.examples_per_step):
            batches = [collate(each, settings, self.device) for each in cut(rows, settings.batch_size)]
            steps.append((batches, sum(int((each["labels"] != IGNORE).sum()) for each in batches), token_count(rows)))
        Path(job.output, "metrics.jsonl").unlink(missing_ok=True)  # of settings that ran out of memory
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        log = StepLog(job)
        for step, (batches, targets, tokens) in enumerate(steps, 1):
            loss, norm = self.backward(batches, targets, settings), {}
            if step == 1:  # which is not timed. In bf16, the norm would have three digits
                norm["grad_norm"] = float(torch.nn.utils.get_total_norm([each.grad.float() for each in self.trained]))
            optimizer.step()
            optimizer.zero_grad()
            log.record(step, loss, tokens=tokens, **norm)


class Search:
    """The batch size first, with the attention that is likely fastest; then one change at a time."""

    def __init__(self, peer: Peer, job: Job) -> None:
        self.peer, self.rows, self.cuda = peer, job.examples(), job.device == "cuda"
        self.sizes = sorted({max(1, job.examples_per_step // parts) for parts in (8, 4, 2, 1)})
        self.speeds: dict[Settings, float] = {}
        self.errors: dict[Settings, str] = {}

    def attentions(self) -> list[str]:
        if not self.cuda:
            return ["varlen", "sdpa"]
        equal = len({len(tokens) for tokens, _ in self.rows}) == 1  # cuDNN plans again for every shape
        installed = [name for name, package in _FLASH_PACKAGES.items() if find_spec(package)]
        return [*["cudnn"] * equal, *installed, "varlen", "sdpa"]

    def works(self, settings: Settings) -> bool:
        try:
            self.speeds[settings] = self.peer.trial(self.rows, settings)
        except Exception as error:  # out of memory, or a kernel that this device lacks
            self.errors[settings] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(f"trial at {settings}: {self.errors.get(settings) or f'{self.speeds[settings]:,.0f} tokens/s'}")
        return settings in self.speeds

    def ranking(self) -> list[Settings]:
        return sorted(self.speeds, key=self.speeds.__getitem__, reverse=True)

    def run(self) -> list[Settings]:
        for checkpointing in (False, True):  # only if nothing fits without it
            for attention in self.attentions():
                if self.speeds:
                    self.works(replace(self.ranking()[0], attention=attention))
                    continue
                for size in self.sizes:
                    if not self.works(Settings(attention, size, checkpointing, fused_head=self.peer.liger)):
                        break
            if self.speeds:
                break
        else:
            raise RuntimeError(f"No settings work. The last trial: {list(self.errors.values())[-1]}")
        # FlexAttention compiles for up to a minute, so it is tried only where nothing else was padding-free.
        if self.cuda and all(each.attention == "sdpa" for each in self.speeds):
            self.works(replace(self.ranking()[0], attention="flex_attention"))
        if self.peer.liger:
            best = replace(self.ranking()[0], fused_head=False)
            while not self.works(best) and best.batch_size > self.sizes[0]:  # whole logits need more room
                best = replace(best, batch_size=best.batch_size // 2)
        return self.ranking()


def measure(peer: Peer, job: Job) -> None:
    search = Search(peer, job)
    ranking = [Settings(**job.settings["chosen"])] if job.settings["chosen"] else search.run()
    trials = [asdict(each) | {"outcome": outcome} for each, outcome in (search.speeds | search.errors).items()]
    for settings in ranking:
        try:
            peer.train(job, settings)
        except torch.OutOfMemoryError:  # a trial holds no optimizer state
            if settings == ranking[-1]:
                raise
        else:
            return add_measurement(job, settings=asdict(settings), trials=trials)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    jobs = [Job.load(path) for path in sys.argv[1:]]
    peer = Peer(jobs[0])
    for job in jobs:
        measure(peer, job)
