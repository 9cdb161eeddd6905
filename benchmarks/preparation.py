"""Time how long tunekit and TRL take to turn a JSON Lines file of chats into tokens.

    python benchmarks/preparation.py --rows 20000 200000

Each is a fresh process with empty caches, timed after its imports. tunekit's work includes the masks, the checks and
writing its cache. TRL's is `load_dataset` and `SFTTrainer`'s own preparation at its defaults, around a one-layer model.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from runner import execute
from workloads import VOCABULARY


def write_chats(path: Path, rows: int) -> None:
    """About 200 tokens each. One in four has a second exchange."""
    rng, vocabulary = random.Random(0), VOCABULARY.split()
    with path.open("w") as file:
        for _ in range(rows):
            lengths = [("user", 40), ("assistant", 220)] * rng.choice([1, 1, 1, 2])
            turns = [
                {"role": role, "content": " ".join(rng.choices(vocabulary, k=rng.randint(5, most)))}
                for role, most in lengths
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def tunekit_seconds(model: str, data: str) -> float:
    from tunekit.data import chat_dataset, chat_tokenizer

    dataset = chat_dataset(chat_tokenizer(model), data_files=data)
    started = time.perf_counter()
    len(dataset)
    return time.perf_counter() - started


def trl_seconds(model: str, data: str) -> float:
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    small = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    tokenizer, folder = AutoTokenizer.from_pretrained(model), Path(data).parent
    settings = SFTConfig(str(folder / "trl"), use_cpu=True, bf16=False, report_to="none")
    started = time.perf_counter()
    rows = load_dataset("json", data_files=data, split="train", cache_dir=str(folder / "datasets"))
    SFTTrainer(small, settings, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - started


def compare(model: str, rows: int, folder: Path) -> None:
    write_chats(data := folder / "chats.jsonl", rows)
    for title, name in (("tunekit", "tunekit"), ("tunekit again", "tunekit"), ("TRL", "trl")):
        peak = execute([sys.executable, __file__, "--model", model, "--child", name, str(data)], log := folder / "log")
        seconds = float(log.read_text().splitlines()[-1])
        print(f"{rows:>9,} chats, {title:<14}{seconds:>7.1f} s{peak / 1e9:>7.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, file = args.child
        os.environ["TUNEKIT_CACHE"] = str(Path(file).with_name("tunekit"))
        print(f"\n{(tunekit_seconds if name == 'tunekit' else trl_seconds)(args.model, file)}")
    else:
        for count in args.rows:
            with tempfile.TemporaryDirectory() as scratch:
                compare(args.model, count, Path(scratch))
