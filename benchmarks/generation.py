"""Time greedy generation in tunekit and transformers, taking turns, and check that their tokens agree.

    python benchmarks/generation.py

Both run in fp32, prompt included. Figures are medians over the rounds, after one that is not timed.
"""

import argparse
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tunekit.generation import Sampling, load_generator

TOPICS = ["the tides", "how bread rises", "the history of chess", "volcanoes", "sleep", "bees", "maps", "bridges"]


def compare(source: str, device: str, tokens: int, rounds: int) -> None:
    generator = load_generator(source, device=device, dtype="fp32")
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def ours(chats: list) -> list[list[int]]:
        return [reply.tokens for reply in generator.generate(chats, Sampling(max_new_tokens=tokens))]

    def theirs(chats: list) -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        rows = model.generate(**inputs.to(device), max_new_tokens=tokens, do_sample=False)
        new = rows[:, inputs["input_ids"].shape[1] :].tolist()
        return [[token for token in row if token != tokenizer.eos_token_id] for row in new]

    for size in (1, len(TOPICS)):
        chats = [[{"role": "user", "content": f"Write a long essay on {topic}."}] for topic in TOPICS[:size]]
        replies, times = ours(chats), {ours: [], theirs: []}
        agree = replies == theirs(chats)
        for _ in range(rounds):
            for function, seconds in times.items():
                started = time.perf_counter()
                function(chats)
                seconds.append(time.perf_counter() - started)
        fast, slow = (sum(map(len, replies)) / median(seconds) for seconds in times.values())
        print(f"batch {size}: tunekit {fast:.1f} tokens/s, transformers {slow:.1f} ({fast / slow:.2f}x), {agree=}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    compare(args.model, args.device, args.tokens, args.rounds)
