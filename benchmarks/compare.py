"""Time LoRA fine-tuning in tunekit, TRL + PEFT and torchtune, on the same token ids.

    python benchmarks/compare.py --torchtune-python .venv-torchtune/bin/python --json results.json --chart speed.svg

Method
  The job       LoRA of rank 8 and alpha 16 on q, v, output and the MLP, no dropout, AdamW. The peers read the ids
                that `tunekit check --dump` writes, in file order, so each step holds the same examples for all.
                With --dpo, the loss is DPO's with beta 0.1, and the reference is the model with its adapters off.
  Settings      tunekit runs at its defaults. Each peer runs its own training loop, without activation checkpointing,
                at the fastest settings that short trials find for the workload (listed in tuning.py). The choice is
                kept in WORK_DIR/settings; delete that folder to choose again.
  Rounds        Every run is a fresh process. The trainers take turns, in an order that rotates, because a machine's
                speed drifts. Figures are medians over the rounds.
  Tokens/s      All real input tokens, prompts included and padding not, over the wall time of the timed steps.
  Peak memory   On a CPU, the peak RSS of the whole process. On CUDA, the peak that torch allocated.
  First loss    Taken before any update, so the trainers must agree on it.
  Needed FLOP/s What the step needs, whoever computes it: shared prefixes once, the head on targets, and nothing twice.
                That is 4 FLOPs a token for each weight (forward and input gradient; frozen weights need none of their
                own), 6 x layers x heads x head size x length^2 a sequence for causal attention, and nothing for
                adapters or a recurrence.
  Product rate  The best square matrix product that `tunekit doctor` measures. The needed FLOP/s as a share of that is
                the figure that carries between machines.
"""

import argparse
import json
import shutil
import sys
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import Any

from job import Job, read_lines
from report import LABELS, chart, summarise, table
from runner import BenchmarkError, Runner, execute
from tuning import best_settings
from workloads import write_workloads


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="key=value", help="overrides of tunekit's config")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub id or folder (default: %(default)s)")
    add("--data", type=Path, action="append", metavar="FILE", help="repeatable (default: three generated workloads)")
    add("--dpo", action="store_true", help="time DPO against TRL, on --data files of preference pairs")
    add("--examples-per-step", type=int, metavar="N", help="default: 16, or 2 where rows average over 1,000 tokens")
    add("--steps", type=int, default=4, metavar="N", help="steps in a run, untimed ones included (default: 4)")
    add("--untimed-steps", type=int, default=1, metavar="N", help="default: 1; use 3 on a GPU, where code is compiled")
    add("--rounds", type=int, default=3, metavar="N", help="default: 3")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--peers", metavar="A,B", help="of trl, torchtune and peft (default: trl, or peft without it, and torchtune)")
    add("--torchtune-python", metavar="PATH", help="the Python of an environment with torchtune-requirements.txt")
    add("--work-dir", type=Path, default=Path("runs/benchmark"), help="for logs and settings (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results, with every round, as JSON")
    add("--chart", type=Path, metavar="FILE", help="draw the results as SVG")
    args = parser.parse_intermixed_args()

    if args.rounds < 1 or (args.examples_per_step is not None and args.examples_per_step < 1):
        parser.error("--rounds and --examples-per-step must be at least 1")
    if not 0 < args.untimed_steps < args.steps:
        parser.error("--untimed-steps must be at least 1, and less than --steps")
    for path in [*(args.data or []), *(file.parent for file in (args.json, args.chart) if file)]:
        if not path.exists():
            parser.error(f"{path} does not exist")
    if args.data and len({file.name for file in args.data}) < len(args.data):
        parser.error("--data files need different names")
    if args.torchtune_python and not shutil.which(args.torchtune_python):
        parser.error(f"--torchtune-python: {args.torchtune_python} is not a program")
    if args.dpo and not (args.data and args.peers in (None, "trl")):
        parser.error("--dpo needs --data, and its only peer is trl")
    if args.dpo:
        args.peers = ["trl"]
    elif args.peers:
        args.peers = list(dict.fromkeys(args.peers.split(",")))
    else:
        args.peers = ["trl" if find_spec("trl") else "peft", "torchtune"]
        if not args.torchtune_python:
            print("Skipping torchtune, which needs --torchtune-python (see benchmarks/torchtune-requirements.txt).")
            args.peers.pop()
    if not set(args.peers) <= {"trl", "torchtune", "peft"}:
        parser.error("--peers takes trl, torchtune and peft, separated by commas")
    if "torchtune" in args.peers and not args.torchtune_python:
        parser.error("torchtune needs --torchtune-python")
    return args


def model_folder(model: str) -> str:
    if Path(model).is_dir():
        return str(Path(model).resolve())
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"--model: {model} is not a folder, and could not be downloaded: {error}") from error


def describe_machine(device: str, work: Path) -> dict[str, Any]:
    log = work / "machine.log"
    execute([sys.executable, "-m", "tunekit", "doctor", "--json", "--device", device], log)
    machine = json.loads(log.read_text().splitlines()[-1])
    machine["versions"] = {name: version(name) for name in ("torch", "transformers", "peft", "trl") if find_spec(name)}
    rates = ", ".join(f"{rate / 1e9:,.1f} in {dtype}" for dtype, rate in machine["flops_per_second"].items())
    print(f"{machine['name']}. Matrix products, in GFLOP/s: {rates}.")
    return machine


def prepare(data: Path, model: str, device: str, args: argparse.Namespace, runner: Runner) -> Job:
    """Have tunekit tokenize a file, and size the job to it."""
    folder = args.work_dir / "workloads" / data.name
    folder.mkdir(parents=True, exist_ok=True)
    dump = folder / "tokens.jsonl"
    execute([*runner.tunekit("check", model, str(data), device), "--dump", str(dump)], folder / "check.log")
    lengths = [len(row["tokens"]) for row in read_lines(dump)]
    size = args.examples_per_step or (2 if mean(lengths) > 1000 else 16)
    if (count := len(lengths) // (1 + args.dpo)) < size * args.steps:
        raise BenchmarkError(f"{data} has {count} examples, too few for {args.steps} steps of {size}.")
    return Job(model, str(data), str(dump), device, size, args.steps, args.untimed_steps, {}, output="", dpo=args.dpo)


def compare(job: Job, args: argparse.Namespace, runner: Runner, machine: dict[str, Any]) -> dict[str, Any]:
    print(f"\n{job.data}: {job.steps} steps of {job.examples_per_step} examples")
    names = ["tunekit", *args.peers]
    jobs = {name: replace(job, output=str(Path(job.dump).with_name(name))) for name in names}
    for peer in args.peers:
        settings = best_settings(peer, jobs[peer], runner, machine, args.work_dir / "settings")
        jobs[peer] = replace(jobs[peer], settings=settings)
        print(f"  {LABELS[peer]} runs at {settings}")
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for number in range(args.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rounds[name].append(runner.measure(name, jobs[name]))
            print(f"  round {number + 1}, {LABELS[name]}: {rounds[name][-1]['tokens_per_second']:,.0f} tokens/s")
    summary = summarise(job, rounds, max(machine["flops_per_second"].values()))
    summary["estimated_seconds"] = runner.estimate(jobs["tunekit"])
    return summary | {"settings": {"tunekit": args.overrides} | {peer: jobs[peer].settings for peer in args.peers}}


def main() -> None:
    args = parse_arguments()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    runner, model = Runner(args.overrides, args.torchtune_python, args.dpo), model_folder(args.model)
    machine = describe_machine(args.device, args.work_dir)
    files = args.data or write_workloads(args.work_dir, rows=args.steps * (args.examples_per_step or 16))
    results: dict[str, Any] = {"model": args.model, "machine": machine, "workloads": []}
    # All files are read first, so that a bad one is found before anything slow has run.
    for job in [prepare(file, model, machine["device"], args, runner) for file in files]:
        results["workloads"].append(compare(job, args, runner, machine))
        print(f"\n{table(results['workloads'][-1])}")
        if args.json:  # after each workload, so that an interrupted run keeps what it has
            args.json.write_text(json.dumps(results, indent=2) + "\n")
        if args.chart:
            args.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # progress shows in a pipe too
    try:
        main()
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
