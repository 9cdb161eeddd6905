"""Runs one trainer on one job in a fresh process, and measures it.

Nothing in this process may import torch: Linux starts a child's peak RSS at its parent's.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from job import Job, read_lines

HERE = Path(__file__).parent
ENVIRONMENT = {
    **os.environ,
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # transformers' Trainer would spread over every GPU that it can see.
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
}


class BenchmarkError(Exception):
    pass


def execute(command: list[str], log: Path) -> int:
    """Run a command to its end, and return its peak RSS in bytes."""
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=ENVIRONMENT) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if code := os.waitstatus_to_exitcode(status):
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        raise BenchmarkError(f"A process ended with status {code}. The end of {log}:\n{tail}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@dataclass(frozen=True)
class Runner:
    tunekit_overrides: list[str]
    torchtune_python: str | None
    dpo: bool = False

    def tunekit(self, action: str, model: str, data: str, device: str, *overrides: str) -> list[str]:
        recipe, config = ("dpo", "qwen2_5_3b_dpo") if self.dpo else ("lora_single_device", "qwen2_5_3b_lora")
        return [
            *(sys.executable, "-m", "tunekit", action, recipe, "--config", config),
            *(f"base_model={model}", f"dataset.data_files={data}", f"device={device}"),
            *("shuffle=false", "val_fraction=0", *overrides, *self.tunekit_overrides),
        ]

    def command(self, trainer: str, job: Job) -> list[str]:
        if trainer == "tunekit":
            size = [f"global_batch_size={job.examples_per_step}", f"max_steps={job.steps}"]
            output = [f"output_dir={job.output}", "save_adapter_weights_only=true", "log_peak_memory_stats=true"]
            return self.tunekit("run", job.model, job.data, job.device, *size, *output)
        job_file = Path(job.output, "job.json")
        job_file.parent.mkdir()
        job_file.write_text(json.dumps(asdict(job)))
        if trainer == "torchtune":
            return [str(self.torchtune_python), str(HERE / "peer_torchtune.py"), str(job_file)]
        return [sys.executable, str(HERE / "peer_transformers.py"), trainer, str(job_file)]

    def estimate(self, job: Job) -> float:
        """The seconds that `tunekit check` expects of the job's steps."""
        log, size = Path(job.dump).with_name("estimate.log"), f"global_batch_size={job.examples_per_step}"
        execute(
            [*self.tunekit("check", job.model, job.data, job.device, size, f"max_steps={job.steps}"), "--json"], log
        )
        return json.loads(log.read_text().splitlines()[-1])["training_seconds"]

    def measure(self, trainer: str, job: Job) -> dict[str, float]:
        output = Path(job.output)
        shutil.rmtree(output, ignore_errors=True)  # the last round's
        peak_rss = execute(self.command(trainer, job), output.with_name(f"{trainer}.log"))
        steps = [line for line in read_lines(output / "metrics.jsonl") if "loss" in line]

        tokens = job.tokens_by_step()
        if len(steps) != job.steps or any(step.get("tokens", n) != n for step, n in zip(steps, tokens, strict=True)):
            raise BenchmarkError(
                f"{trainer}'s steps in {output} are not those of {job.dump}, so nothing can be compared. "
                "Use data in which each row makes one sequence, and no override that changes the steps."
            )
        timed = slice(job.untimed_steps, None)
        return {
            "tokens_per_second": sum(tokens[timed]) / sum(step["seconds"] for step in steps[timed]),
            "peak_memory_bytes": peak_rss if job.device == "cpu" else max(step["peak_memory_bytes"] for step in steps),
            "seconds": sum(step["seconds"] for step in steps),
            "first_loss": steps[0]["loss"],
        }
