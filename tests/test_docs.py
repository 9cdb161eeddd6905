"""The examples in the docs run as they are written."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import chat, read_lines, steps, train, write_module, write_rows
from reference import hf_logits, hf_model
from tiny import SMOLLM2

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ROWS = [chat("Which room?", "the kitchen", importance=2), chat("Which?", "the fan in the attic", importance=0.5)]


def example(name):
    return re.search(rf"```python\n# {name}\.py\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)[1]


def test_the_library_example():
    assert SMOLLM2 in example("train")
    write_rows(ROWS, "chats.jsonl")
    Path("train.py").write_text(example("train"))
    runpy.run_path("train.py")
    first, _, last = steps("runs/library")
    assert last["loss"] < first["loss"]
    assert Path("runs/library/model/model.safetensors").is_file()


def test_the_loss_the_metric_and_the_hook(model_of):
    for name in ("my_loss", "my_metric", "my_hook"):
        write_module(name, example(name))
    overrides = ["loss=my_loss.WeightedWithEntropy", "loss.bonus=0.05", "metrics=[my_metric.Brevity]"]
    overrides += ["hooks=[{_component_: my_hook.StopBelow, loss: 100}]", "dataset_val=${dataset}"]
    trainer = train(model_of("qwen2"), f"dataset.data_files={write_rows(ROWS)}", *overrides)

    total = count = 0
    for row, each in zip(ROWS, trainer.data.dataset, strict=True):
        logits, targets = hf_logits(hf_model(model_of("qwen2")), [each])
        predicted = torch.distributions.Categorical(logits=logits)
        total -= row["importance"] * (predicted.log_prob(targets) + 0.05 * predicted.entropy()).sum().item()
        count += len(targets)
    before, only_step = read_lines("out/metrics.jsonl")
    assert only_step["loss"] == pytest.approx(total / count, rel=1e-5) == before["val_loss"]
    assert only_step["val_loss"] < before["val_loss"]
    assert {"entropy", "val_entropy", "val_brevity"} <= only_step.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
