"""Finds a peer's fastest settings for one workload on this machine."""

import hashlib
import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from job import Job
from runner import BenchmarkError, Runner

Settings = dict[str, Any]


def candidates(peer: str, job: Job, rates: dict[str, float]) -> tuple[Settings, list[Settings]]:
    """Settings to start from, and changes to try on top of the best so far."""
    cuda, bf16 = job.device == "cuda", rates.get("bf16", 0) > rates["fp32"] / 2
    start: Settings = {"dtype": "bf16" if bf16 else "fp32", "batch_size": 1, "padding_free": False, "compile": False}
    changes: list[Settings] = []
    if peer != "torchtune":  # which has one attention, and no autocast
        start |= {"attention": "sdpa", "autocast": cuda and bf16}
        if not cuda:
            changes.append({"attention": "eager"})
        elif find_spec("flash_attn"):
            changes.append({"attention": "flash_attention_2"})
        if bf16:
            changes.append({"autocast": not cuda})
    if bf16 and not cuda:
        changes.append({"dtype": "fp32"})
    # Larger batches keep a GPU busy; on a CPU they soon add only padding or masked attention.
    sizes = [n for n in (2, 4, 8, 16, 32) if job.examples_per_step % n == 0]
    for size in sizes[-3:] if cuda else sizes[:1]:
        changes += [{"batch_size": size, "padding_free": free} for free in (False, True)[: 2 - job.dpo]]
    if cuda:
        changes.append({"compile": True})
    elif 4 in sizes and not job.dpo:  # TRL's DPO has no packing
        changes.append({"batch_size": 4, "padding_free": True})
    return start, changes


def best_settings(peer: str, job: Job, runner: Runner, machine: dict[str, Any], cache: Path) -> Settings:
    start, changes = candidates(peer, job, machine["flops_per_second"])
    if job.device == "cpu":  # one small timed step, or the trials would take longer than the benchmark
        size = next(n for n in (4, 2, 1) if job.examples_per_step % n == 0)
        job = replace(job, examples_per_step=size, steps=2, untimed_steps=1)
    inputs = [job.model, job.examples(), machine["name"], machine["versions"], start, changes]
    saved = cache / f"{peer}-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]}.json"
    if saved.exists():
        return json.loads(saved.read_text())

    def trial(settings: Settings) -> float:
        speed = runner.measure(peer, replace(job, settings=settings))["tokens_per_second"]
        print(f"  trial of {peer} at {settings}: {speed:,.0f} tokens/s")
        return speed

    best, best_speed = start, trial(start)
    for change in changes:
        try:
            if (speed := trial(best | change)) > best_speed:
                best, best_speed = best | change, speed
        except BenchmarkError as error:  # out of memory, say
            print(f"  trial of {peer} at {best | change} failed. {error}")
    cache.mkdir(exist_ok=True)
    saved.write_text(json.dumps(best))
    return best
