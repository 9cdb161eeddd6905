"""Compare `tunekit autotune` with trying every candidate, then search again under a memory limit.

    python benchmarks/autotune.py --processes 2 'autotune.recompute=[none,layer]' [key=value ...]

The winner is judged by its figure in the exhaustive search, so a lucky trial of its own does not flatter it.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

PLAN = ("replicate", "shard", "shard_stage", "tensor", "pipeline", "micro_batch_size", "recompute")
SETTINGS = ["seed=0", "dtype=auto", "global_batch_size=8", "val_fraction=0", "metrics=[]", "autotune.task_limit=9999"]


def tunekit(command: str, processes: int, *arguments: str) -> None:
    flags = [f"--nproc-per-node={processes}"] * (processes > 1)
    words = [sys.executable, "-m", "tunekit", command, *flags, "lora_distributed", "--config", *arguments]
    subprocess.run(words, check=True, stdout=sys.stderr)


def search(folder: Path, processes: int, *overrides: str) -> list[dict[str, str]]:
    tunekit("autotune", processes, "smollm2_135m_lora", *SETTINGS, *overrides, f"output_dir={folder}")
    return list(csv.DictReader((folder / "history.csv").read_text("utf-8").splitlines()))


def plan_of(row: dict[str, str]) -> str:
    return " ".join(f"{name}={row[name]}" for name in PLAN if row[name])


def compare(folder: Path, processes: int, overrides: list[str]) -> None:
    # No trial says anything of another's loss, so with that metric none is skipped.
    everything = search(folder / "exhaustive", processes, *overrides, "autotune.metric=loss")
    everything = [row for row in everything if row["outcome"] == "ok"]
    speeds = {plan_of(row): float(row["samples_per_second"]) for row in everything}
    best = max(speeds, key=speeds.__getitem__)
    found = search(folder / "search", processes, *overrides)
    print(f"Exhaustive: {len(speeds)} trials, the slowest at {min(speeds.values()) / speeds[best]:.2f} of {best}")
    print(f"Search: {len(found)} trials, {plan_of(found[0])} at {speeds[plan_of(found[0])] / speeds[best]:.2f} of that")

    # Just too little for the winner, by the estimate and as measured.
    limit = int(0.99 * min(int(found[0][key]) for key in ("peak_memory_bytes", "estimated_memory_bytes")))
    limited = search(folder / "limited", processes, *overrides, f"autotune.memory_limit={limit}")
    tunekit("run", processes, str(folder / "limited" / "best.yaml"), "max_steps=10", "save_adapter_weights_only=true")
    peak = json.loads((folder / "limited" / "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]
    print(
        f"Under {limit / 1e9:.2f} GB: {len(limited)} trials, {plan_of(limited[0])}, which took "
        f"{int(limited[0]['peak_memory_bytes']) / 1e9:.2f} GB in its trial and {peak / 1e9:.2f} GB in 10 steps"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--output", type=Path, help="keeps the three searches; run it again to resume them")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare(options.output or Path(scratch), options.processes, options.overrides)
