"""Compare `tunekit check`'s memory estimate with the measured peak RSS of a whole run, on a CPU.

    python benchmarks/memory.py --model HuggingFaceTB/SmolLM2-135M-Instruct --lengths 512 2048 [key=value ...]

Each run trains on one row of about that many tokens, four fifths of them trained, and saves the merged model.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from runner import Runner, execute
from workloads import VOCABULARY


def measure(model: str, length: int, steps: int, runner: Runner, folder: Path) -> None:
    words = random.Random(0).choices(VOCABULARY.split(), k=length - 30)  # the template adds about 30
    turns = {"user": words[: length // 5], "assistant": words[length // 5 :]}
    data, log = folder / "row.jsonl", folder / "log"
    data.write_text(json.dumps({"messages": [{"role": role, "content": " ".join(turns[role])} for role in turns]}))
    overrides = [f"output_dir={folder / 'run'}", f"max_steps={steps}", f"tokenizer.max_seq_len={2 * length}"]
    execute([*runner.tunekit("check", model, str(data), "cpu", *overrides), "--json"], log)
    report = json.loads(log.read_text().splitlines()[-1])
    peak = execute(runner.tunekit("run", model, str(data), "cpu", *overrides), log)
    estimate = report["peak_memory_bytes"]
    print(
        f"{report['tokens']:>7,} tokens, recompute {report['plan']['recompute']}: "
        f"measured {peak / 1e9:.2f} GB, estimated {estimate / 1e9:.2f} GB ({estimate / peak - 1:+.0%})",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--steps", type=int, default=2, help="the optimizer's state exists from the second")
    args = parser.parse_args()
    for tokens in args.lengths:
        with tempfile.TemporaryDirectory() as scratch:
            measure(args.model, tokens, args.steps, Runner(args.overrides, None), Path(scratch))
