"""Three seeded chat workloads. Speed depends on lengths and on what rows share, so the text is random words."""

import json
import random
from pathlib import Path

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
