"""Score multiple-choice tasks in tunekit and in transformers, taking turns, and compare every choice's score.

    python benchmarks/evaluation.py [--source FOLDER]

All run in fp32, from the questions' text to their scores. transformers gets one sequence for each choice, sorted by
length into padded batches, without a cache. `plain` takes the model's logits, as lm-eval and OLMo do. `lean` also runs
the head only where a token is scored. Times are medians over the rounds, after a short warm-up.
"""

import argparse
import time
from functools import partial
from statistics import median

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tunekit.data import chat_tokenizer
from tunekit.evaluation import Downstream, Evaluation
from tunekit.evaluation.scoring import scored


class Reference:
    """Shares nothing with tunekit but the questions' text."""

    def __init__(self, source: str, device: str, batch_size: int) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device).eval()
        self.tokenizer, self.batch_size = PreTrainedTokenizerFast.from_pretrained(source), batch_size

    @torch.inference_mode()
    def scores(self, questions: list, *, lean: bool) -> np.ndarray:
        encode, device = partial(self.tokenizer, add_special_tokens=False), self.model.device
        contexts = encode([text for each in questions for text in each.contexts])["input_ids"]
        choices = encode([f" {text}" for each in questions for text in each.choices])["input_ids"]
        order = sorted(range(len(choices)), key=lambda number: len(contexts[number]) + len(choices[number]))
        scores = np.zeros(len(order))
        for start in range(0, len(order), self.batch_size):
            some = order[start : start + self.batch_size]
            # No token sees the padding on its right, so no mask is needed, which is faster.
            ids = pad_sequence([torch.tensor(contexts[n] + choices[n][:-1]) for n in some], batch_first=True).to(device)
            rows = [row for row, n in enumerate(some) for _ in choices[n]]
            places = [len(contexts[n]) - 1 + step for n in some for step in range(len(choices[n]))]
            if lean:
                logits = self.model.lm_head(self.model.model(ids, use_cache=False).last_hidden_state[rows, places])
            else:
                logits = self.model(ids, use_cache=False).logits[rows, places]
            picked = logits.log_softmax(-1)[range(len(rows)), [token for n in some for token in choices[n]]]
            scores[some] = np.bincount(rows, picked.cpu().double().numpy())
        return scores


def compare(args: argparse.Namespace) -> None:
    def first(rows: int) -> list[Downstream]:
        return [Downstream(task=name, source=args.source, batch_size=1, max_batches=rows) for name in args.tasks]

    job = Evaluation(args.model, first(8), device=args.device, dtype="fp32")
    runner, tokenizer = job.load(), chat_tokenizer(args.model)
    reference = Reference(args.model, args.device, args.batch_size)
    reference.scores(list(first(8)[0].questions()), lean=False)
    print(f"microbatch_tokens={runner.plan.microbatch_tokens}, and {args.batch_size} sequences for transformers")

    def ours(task: Downstream) -> np.ndarray:
        task.prepare(tokenizer, runner.model.spec)
        return np.concatenate([scores for _, scores in scored(runner, task.examples())])

    ours(first(8)[0])  # to warm up
    totals = np.zeros(3)
    for name, task in zip(args.tasks, first(args.rows), strict=True):
        questions = list(task.questions())
        ways = [partial(ours, task), *(partial(reference.scores, questions, lean=lean) for lean in (False, True))]
        times, scores = [[], [], []], [None] * 3
        for _ in range(args.rounds):
            for number, way in enumerate(ways):
                started = time.perf_counter()
                scores[number] = way()
                times[number].append(time.perf_counter() - started)
        totals += (seconds := np.array(list(map(median, times))))
        gap = max(np.abs(scores[0] - other).max() for other in scores[1:])
        print(f"{name}: {len(scores[0])} choices, largest gap {gap:.1e}; {summary(seconds)}", flush=True)
        print(f"  rounds: {np.round(times, 1).tolist()}")
    print(f"all: {summary(totals)}")


def summary(seconds: np.ndarray) -> str:
    own, plain, lean = seconds
    return f"tunekit {own:.1f} s, plain {plain:.1f} s ({plain / own:.2f}x), lean {lean:.1f} s ({lean / own:.2f}x)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--source", help="A folder that holds the tasks; by default, the hub.")
    parser.add_argument("--tasks", nargs="+", default=["piqa", "arc_easy", "hellaswag", "winogrande"])
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16, help="Sequences in a batch of transformers.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    compare(parser.parse_args())
