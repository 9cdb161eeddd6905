"""The bundled multiple-choice tasks, with OLMo's prompts and metrics."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from tunekit.evaluation.questions import Metric, Question

Row = dict[str, Any]
TaskName = Literal[
    "piqa",
    "hellaswag",
    "winogrande",
    "openbook_qa",
    "sciq",
    "arc_easy",
    "copa",
    "rte",
    "commitment_bank",
    "mrpc",
    "sst2",
]
_CLOSED_UP = [
    (" n't", "n't"),
    (" )", ")"),
    ("( ", "("),
    ('" ', '"'),
    (' "', '"'),
    (" '", "'"),
    (" .", "."),
    (" ,", ","),
]


class Task(NamedTuple):
    question: Callable[[Row], Question]
    metric: Metric
    repo: str
    config: str | None
    folder: str  # in OLMo's hf_datasets
    revision: str | None = None


def _piqa(row: Row) -> Question:
    return Question.of(f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], int(row["label"]))


def _hellaswag(row: Row) -> Question:
    context = f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"
    return Question.of(_without_tags(context), list(map(_without_tags, row["endings"])), int(row["label"]))


def _winogrande(row: Row) -> Question:
    before, after = row["sentence"].split("_", 1)
    return Question([before + row["option1"], before + row["option2"]], [after.strip()] * 2, int(row["answer"]) - 1)


def _openbook_qa(row: Row) -> Question:
    return Question.of(row["question_stem"], row["choices"]["text"], _keyed(row["answerKey"]))


def _sciq(row: Row) -> Question:
    choices = [row["distractor1"], row["distractor2"], row["distractor3"], row["correct_answer"]]
    return Question.of(f"{row['support'].strip()}\nQuestion: {row['question']}\nAnswer:", choices, 3)


def _arc(row: Row) -> Question:
    return Question.of(f"Question: {row['question']}\nAnswer:", row["choices"]["text"], _keyed(row["answerKey"]))


def _copa(row: Row) -> Question:
    context = f"{row['premise'].strip()[:-1]} {'because' if row['question'] == 'cause' else 'therefore'}"
    choices = [each[:1].lower() + each[1:] for each in (row["choice1"], row["choice2"])]
    return Question.of(context, choices, int(row["label"]))


def _rte(row: Row) -> Question:
    context = f"{row['sentence1']}\nQuestion: {row['sentence2']} True or False?\nAnswer:"
    return Question.of(context, ["True", "False"], int(row["label"]))


def _commitment_bank(row: Row) -> Question:
    context = f"{row['premise']}\nQuestion: {row['hypothesis']}. True, False or Neither?\nAnswer:"
    return Question.of(context, ["True", "False", "Neither"], int(row["label"]))


def _mrpc(row: Row) -> Question:
    sentences = f"Sentence 1: {_closed_up(row['sentence1'])}\nSentence 2: {_closed_up(row['sentence2'])}"
    context = f"{sentences}\nQuestion: Do both sentences mean the same thing?\nAnswer:"
    return Question.of(context, ["yes", "no"], 1 - int(row["label"]))


def _sst2(row: Row) -> Question:
    context = f"{_closed_up(row['sentence'])}\nQuestion: Is this sentence positive or negative?\nAnswer:"
    return Question.of(context, ["negative", "positive"], int(row["label"]))


def _without_tags(text: str) -> str:
    """HellaSwag's texts from wikiHow hold tags such as [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _closed_up(text: str) -> str:
    """GLUE's sentences have spaces around their punctuation."""
    for spaced, closed in _CLOSED_UP:
        text = text.replace(spaced, closed)
    return text


def _keyed(key: str | int) -> int:
    return int(key) - 1 if (key := str(key).strip()).isdecimal() else ord(key) - ord("A")


TASKS: dict[str, Task] = {
    # Its main branch holds a loading script, which `datasets` no longer runs.
    "piqa": Task(_piqa, "len_norm", "ybisk/piqa", None, "piqa/plain_text", "refs/convert/parquet"),
    "hellaswag": Task(_hellaswag, "len_norm", "Rowan/hellaswag", None, "hellaswag/none"),
    "winogrande": Task(_winogrande, "acc", "allenai/winogrande", "winogrande_xl", "winogrande/winogrande_xl"),
    "openbook_qa": Task(_openbook_qa, "len_norm", "allenai/openbookqa", "main", "openbookqa/main"),
    "sciq": Task(_sciq, "acc", "allenai/sciq", None, "sciq/none"),
    "arc_easy": Task(_arc, "acc", "allenai/ai2_arc", "ARC-Easy", "ai2_arc/ARC-Easy"),
    "copa": Task(_copa, "acc", "aps/super_glue", "copa", "super_glue/copa"),
    "rte": Task(_rte, "len_norm", "nyu-mll/glue", "rte", "glue/rte"),
    "commitment_bank": Task(_commitment_bank, "acc", "aps/super_glue", "cb", "super_glue/cb"),
    "mrpc": Task(_mrpc, "f1", "nyu-mll/glue", "mrpc", "glue/mrpc"),
    "sst2": Task(_sst2, "acc", "nyu-mll/glue", "sst2", "glue/sst2"),
}
