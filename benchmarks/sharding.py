"""Measure what each process holds in full fine-tuning on a CPU, alone and under plans for two processes.

    python benchmarks/sharding.py --model MODEL [--plans shard=2,shard_stage=3 tensor=2] [key=value]

After the second update, when weights, gradients and optimizer state all exist, a hook in each process sums the storage
of every live tensor, and reads how much the RSS has grown since before the model loaded. Peaks include loading.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

PLANS = [*(f"shard=2,shard_stage={stage}" for stage in (1, 2, 3)), "tensor=2", "pipeline=2"]


class Holdings:
    def check(self, trainer) -> None:
        self.before, self.estimate = psutil.Process().memory_info().rss, trainer.plan.peak_memory_bytes

    def on_step(self, trainer, metrics) -> None:
        import torch

        from tunekit import world
        from tunekit.ops.device_memory import release_freed_memory

        if trainer.step < 2:
            return
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        tensors += [each.grad for each in tensors if each.is_leaf and type(each.grad) is torch.Tensor]
        storages = {
            each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors if each.is_cpu
        }
        release_freed_memory()
        own = sum(storages.values()), psutil.Process().memory_info().rss - self.before
        figures = [*map(max, zip(*world.gathered(own), strict=True)), metrics["peak_memory_bytes"], self.estimate]
        if world.is_leader():
            print("HELD", json.dumps(figures), flush=True)
        world.gathered(None)
        os._exit(0)  # saving would only take time


def measure(model: str, plan: str, overrides: list[str]) -> list[int]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "tunekit", "run", *["--nproc-per-node=2"] * bool(plan), "full_distributed"]
        command += ["--config", "qwen2_5_0_5b_full", f"base_model={model}", f"output_dir={scratch}/run", "device=cpu"]
        command += ["max_steps=2", "global_batch_size=4", "val_fraction=0", "seed=0", "hooks=[sharding.Holdings]"]
        command += [*(f"plan.{each}" for each in plan.split(",") if each), *overrides]
        result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    if "HELD" not in result.stdout:
        sys.exit(result.stderr)
    return json.loads(result.stdout.partition("HELD")[2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", required=True, help="a hub id, or a folder's whole path")
    parser.add_argument("--plans", nargs="+", default=PLANS)
    args = parser.parse_args()
    print("| Plan | Tensors | Growth of RSS | Peak RSS | Estimated peak |\n|---|---|---|---|---|")
    alone = None
    for plan in ["", *args.plans]:
        figures = measure(args.model, plan, args.overrides)
        alone = alone or figures
        cells = [f"{value / 1e9:.2f} GB ({value / base:.2f}x)" for value, base in zip(figures, alone, strict=True)]
        print(f"| {plan or 'one process'} | {' | '.join(cells[:3])} | {figures[3] / 1e9:.2f} GB |", flush=True)
