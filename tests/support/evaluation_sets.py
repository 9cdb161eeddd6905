"""Small sets to evaluate on. The rows are model-written, in the columns of each bundled task."""

import json
from pathlib import Path

import numpy as np
from helpers import read_lines, write_rows

CHOICES = {"text": ["a fan", "a lamp", "a door"], "label": ["A", "B", "C"]}
# A row of each task, with the contexts, the choices and the gold choice that it must give.
ROWS = {
    "piqa": (
        {"goal": "Cool a room", "sol1": "Run the oven", "sol2": "Run the fan", "label": 1},
        ("Question: Cool a room\nAnswer:", ["Run the oven", "Run the fan"], 1),
    ),
    "hellaswag": (
        {
            "activity_label": "Home",
            "ctx_a": "[header] How to air a room [title] Open it. [step] Wait.",
            "ctx_b": "the AIR",
            "endings": [" moves. [title] Shut it.", "[substeps] sings  loudly"],
            "label": "0",
        },
        ("Home: How to air a room. Open it. Wait. The air", ["moves.. Shut it.", " sings loudly"], 0),
    ),
    "winogrande": (
        {"sentence": "Al lit Bo's room, so _ could see. ", "option1": "Al", "option2": "Bo", "answer": "2"},
        (["Al lit Bo's room, so Al", "Al lit Bo's room, so Bo"], ["could see."] * 2, 1),
    ),
    "openbook_qa": (
        {"question_stem": "Light comes from", "choices": CHOICES, "answerKey": "B "},
        ("Light comes from", CHOICES["text"], 1),
    ),
    "sciq": (
        {
            "support": " Fans move air. ",
            "question": "What moves?",
            **{"distractor1": "ice", "distractor2": "tin", "distractor3": "oak", "correct_answer": "air"},
        },
        ("Fans move air.\nQuestion: What moves?\nAnswer:", ["ice", "tin", "oak", "air"], 3),
    ),
    "arc_easy": (
        {"question": "What opens?", "choices": CHOICES, "answerKey": "3"},
        ("Question: What opens?\nAnswer:", CHOICES["text"], 2),
    ),
    "copa": (
        {"premise": "It got dark. ", "question": "cause", "choice1": "Al sang.", "choice2": "The TV died.", "label": 1},
        ("It got dark because", ["al sang.", "the TV died."], 1),
    ),
    "rte": (
        {"sentence1": "The fan is on.", "sentence2": "It is off.", "label": 1},
        ("The fan is on.\nQuestion: It is off. True or False?\nAnswer:", ["True", "False"], 1),
    ),
    "commitment_bank": (
        {"premise": "It may be on.", "hypothesis": "it is on", "label": 2},
        ("It may be on.\nQuestion: it is on. True, False or Neither?\nAnswer:", ["True", "False", "Neither"], 2),
    ),
    "mrpc": (
        {"sentence1": 'It is n\'t " on " ( yet ) .', "sentence2": "Al 's fan , off .", "label": 1},
        (
            "Sentence 1: It isn't\"on\"(yet).\nSentence 2: Al's fan, off.\n"
            "Question: Do both sentences mean the same thing?\nAnswer:",
            ["yes", "no"],
            0,
        ),
    ),
    "sst2": (
        {"sentence": "it 's a fine lamp . ", "label": 1},
        ("it's a fine lamp. \nQuestion: Is this sentence positive or negative?\nAnswer:", ["negative", "positive"], 1),
    ),
}
WORDS = ["on", "off", "the attic fan", "kitchen", "dim the hall light a little", "lock"]
QUESTIONS = [
    {
        "context": f"Request {n}: " + "please " * (n * 5 % 13) + "turn",
        "choices": [WORDS[(n + step) % 6] for step in (0, 1, 3, 4)[: 2 + n % 3]],
        "gold": n % 2,
    }
    for n in range(23)
]


def node(kind, **arguments):
    return {"_component_": f"tunekit.evaluation.{kind}", **arguments}


def override(*nodes):
    return f"evaluators={json.dumps(nodes)}"


def own_task(rows=QUESTIONS, **arguments):
    return node("MultipleChoice", **{"label": "own", "data_files": write_rows(rows, "own.jsonl")} | arguments)


def token_set(count=11 * 32 + 5, **arguments):
    np.random.RandomState(0).randint(400, size=count).astype(np.uint16).tofile("held.npy")
    return node("Perplexity", **{"label": "held", "paths": ["held.npy"], "sequence_length": 32} | arguments)


def evaluated(folder="out"):
    """The results in metrics.jsonl, by step."""
    lines = read_lines(Path(folder, "metrics.jsonl"))
    results = {line["step"]: {key: line[key] for key in line if key.startswith("eval/")} for line in lines}
    return {step: found for step, found in results.items() if found}
