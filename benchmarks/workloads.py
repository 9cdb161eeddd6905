"""Seeded workloads. Speed depends on lengths and on what rows share, so they are random words or random token ids."""

import json
import random
from pathlib import Path
from typing import NamedTuple

# Common words are one token each in the supported tokenizers, so a count of words is a count of tokens.
VOCABULARY = (
    "time year people way day man thing woman life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room mother area "
    "money story fact month right study book eye job word business issue side kind head house service friend power"
)


def write_workloads(folder: Path, rows: int) -> list[Path]:
    """Lengths here leave room for the chat template, which adds 15 to 30 tokens."""
    rng, vocabulary = random.Random(0), VOCABULARY.split()

    def words(fewest: int, most: int) -> str:
        return " ".join(rng.choices(vocabulary, k=rng.randint(fewest, most)))

    def passages() -> str:
        return "\n".join([f"Query: {words(5, 10)}", *(f"[{n}] {words(60, 104)}" for n in range(1, 21))])

    def ranking() -> str:
        return " > ".join(f"[{n}]" for n in rng.sample(range(1, 21), 20))

    long_system, short_system = words(300, 300), words(12, 12)
    shapes = {
        "instruct": lambda: {"user": words(5, 25), "assistant": words(10, 290)},
        "system_prompt": lambda: {"system": long_system, "user": words(5, 40), "assistant": words(15, 25)},
        "rerank": lambda: {"system": short_system, "user": passages(), "assistant": ranking()},
    }
    paths = []
    for name, turns in shapes.items():
        rng.seed(name)  # so that a longer run starts with the same rows
        chats = [[{"role": role, "content": text} for role, text in turns().items()] for _ in range(rows)]
        paths.append(folder / f"{name}.jsonl")
        paths[-1].write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return paths


class TokenWorkload(NamedTuple):
    """A row is the shared tokens, a prompt and a reply, of which the last is trained. Pairs are ranges of lengths."""

    rows_per_step: int
    shared: int
    prompt: tuple[int, int]
    reply: tuple[int, int]

    def shrunk(self) -> "TokenWorkload":
        """Tiny, yet with enough targets for rounding to average out of the loss."""
        prompt, reply = ((min(low, 40), min(high, 40)) for low, high in (self.prompt, self.reply))
        return TokenWorkload(4, min(self.shared, 40), prompt, reply)

    def write(self, path: Path, steps: int, vocab_size: int) -> None:
        """In the form of `tunekit check --dump`."""
        rng, vocabulary = random.Random(0), range(vocab_size)
        shared = rng.choices(vocabulary, k=self.shared)
        with path.open("w") as file:
            for _ in range(steps * self.rows_per_step):
                prompt, reply = (rng.choices(vocabulary, k=rng.randint(*each)) for each in (self.prompt, self.reply))
                mask = [False] * len(shared + prompt) + [True] * len(reply)
                print(json.dumps({"tokens": shared + prompt + reply, "mask": mask}), file=file)


# The chats have the lengths of `instruct` and `system_prompt` above, template included, in steps that fill a GPU.
TOKEN_WORKLOADS = {
    "packed": TokenWorkload(8, shared=0, prompt=(1, 1), reply=(2047, 2047)),
    "shared_prompt": TokenWorkload(64, shared=310, prompt=(10, 45), reply=(16, 26)),
    "short_chats": TokenWorkload(64, shared=0, prompt=(25, 45), reply=(11, 291)),
}
