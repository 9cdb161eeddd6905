"""What a peer's process is asked to do, and how it reports. Also imported in torchtune's environment."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# These match tunekit's qwen2_5_3b_lora config.
RANK, ALPHA, LEARNING_RATE, WEIGHT_DECAY = 8, 16, 3e-4, 0.01
IGNORE = -100


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass(frozen=True)
class Job:
    model: str  # a local folder
    data: str  # the file that tunekit reads
    dump: str  # tunekit's token ids for that file, which the peers read
    device: str
    examples_per_step: int
    steps: int
    untimed_steps: int
    settings: dict[str, Any]
    output: str
    dpo: bool = False  # each example is two sequences

    @classmethod
    def load(cls, path: str) -> "Job":
        return cls(**json.loads(Path(path).read_text()))

    @property
    def sequences_per_step(self) -> int:
        return self.examples_per_step * (1 + self.dpo)

    def examples(self) -> list[tuple[list[int], list[int]]]:
        """Each sequence's token ids and unshifted labels, in file order."""
        rows = read_lines(Path(self.dump))[: self.sequences_per_step * self.steps]
        return [
            (row["tokens"], [token if on else IGNORE for token, on in zip(row["tokens"], row["mask"], strict=True)])
            for row in rows
        ]

    def tokens_by_step(self) -> list[int]:
        lengths, size = [len(tokens) for tokens, _ in self.examples()], self.sequences_per_step
        return [sum(lengths[start : start + size]) for start in range(0, len(lengths), size)]


class StepLog:
    """Writes a peer's steps in the form of tunekit's metrics.jsonl."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.last = time.perf_counter()

    def record(self, step: int, loss: float, **more: float) -> None:
        import torch  # not at the top: the process that starts the runs must stay small

        line = {"step": step, "loss": loss, **more}
        if self.job.device == "cuda":
            torch.cuda.synchronize()
            line["peak_memory_bytes"] = torch.cuda.max_memory_allocated()
        now = time.perf_counter()
        line["seconds"], self.last = now - self.last, now
        with Path(self.job.output, "metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
