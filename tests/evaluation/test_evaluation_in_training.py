"""Evaluators during a run: when they report, where the results go, and that the run stays the same."""

from pathlib import Path

import pytest
from evaluation_sets import ROWS, evaluated, node, override, own_task, token_set
from helpers import build, cli, job, refused, steps, train, wandb_history, write_module, write_rows

from tunekit.errors import Missing
from tunekit.training import Evaluate

HOOKS = """
class Leave:
    def __init__(self, how: str, step: int):
        self.how, self.step = how, step

    def on_step(self, trainer, metrics):
        if trainer.step == self.step:
            getattr(trainer, self.how)()

class Heard:
    lines = []

    def on_step(self, trainer, metrics):
        self.lines.append(metrics)
"""
NAMES = {"eval/held/CrossEntropyLoss", "eval/held/Perplexity", "eval/downstream/own_acc"}


def leave(how, step):
    write_module("mine", HOOKS)
    return f"hooks=[{{_component_: mine.Leave, how: {how}, step: {step}}}]"


def test_results_reach_the_file_the_logger_and_the_terminal(model_of):
    settings = ["max_steps=5", "eval_every_n_steps=2", "log_every_n_steps=3"]
    logger = "metric_logger=tunekit.training.WandBLogger"
    result = cli("run", *job(model_of("qwen2"), override(token_set(), own_task()), *settings, logger))
    assert result.exit_code == 0, result.output
    results = evaluated()
    assert {step: set(each) for step, each in results.items()} == dict.fromkeys([2, 4, 5], NAMES)
    logged = {row["step"]: row for row in wandb_history("out")}
    assert list(logged) == [2, 3, 4, 5]
    for step, each in results.items():
        assert each.items() <= logged[step].items()
        assert f"{each['eval/held/Perplexity']:.4f}" in result.output


def test_all_bundled_tasks_report_under_olmos_names(model_of):
    for task, (row, _) in ROWS.items():
        write_rows([row], f"{task}.jsonl")
    train(model_of("llama3"), override(*(node("Downstream", task=task, source=".") for task in ROWS)))
    expected = "piqa_len_norm hellaswag_len_norm winogrande_acc openbook_qa_len_norm sciq_acc arc_easy_acc copa_acc "
    expected += "rte_len_norm commitment_bank_acc mrpc_f1 sst2_acc"
    assert {step: list(each) for step, each in evaluated().items()} == {
        2: [f"eval/downstream/{name}" for name in expected.split()]
    }


def test_training_and_resuming_are_unchanged(model_of):
    run = [model_of("qwen3"), "max_steps=4", "model.lora_dropout=0.2", "optimizer.lr=0.01"]
    evaluating = [*run, override(token_set(), own_task()), "eval_every_n_steps=1"]
    train(*run, "output_dir=plain")
    train(*evaluating, "output_dir=whole")
    train(*evaluating, leave("suspend", 2), "save_every_n_steps=1")
    train(*evaluating, "resume_from_checkpoint=true")
    assert evaluated() == evaluated("whole")
    assert list(evaluated()) == [1, 2, 3, 4]
    for folder in ("whole", "out"):
        for key in ("loss", "grad_norm", "computed_tokens"):
            assert [line[key] for line in steps(folder)] == [line[key] for line in steps("plain")]
        weights = "adapter/adapter_model.safetensors"
        assert Path(folder, weights).read_bytes() == Path("plain", weights).read_bytes()


def test_a_finished_run_is_evaluated_again_only_by_other_evaluators(model_of):
    first = job(model_of("qwen2"), override(own_task()), "resume_from_checkpoint=auto")
    assert "evaluating" in cli("run", *first).output
    assert "evaluating" not in cli("run", *first).output
    cli("run", *first, override(token_set()))
    assert set(evaluated()[2]) == NAMES


def test_a_run_that_a_later_hook_ends_is_evaluated(model_of):
    stop = leave("stop", 2)
    train(model_of("qwen2"), "max_steps=9", override(own_task()), stop, "metric_logger=mine.Heard")
    import mine

    assert list(evaluated()) == [2]
    assert evaluated()[2].items() <= mine.Heard.lines[-1].items()


def test_all_that_is_missing_is_listed_before_the_weights_load(model_of):
    absent = [node("Perplexity", label="c4", paths=["a.npy", "b.npy"]), node("Downstream", task="copa", source="sets")]
    trainer = build(model_of("qwen2"), override(*absent, own_task(data_files="onw.jsonl"), token_set()))
    lines = next(hook for hook in trainer.hooks if isinstance(hook, Evaluate)).missing()
    for line, part in zip(lines, ["a.npy", "b.npy", "sets/copa.jsonl", "Did you mean 'own.jsonl'?"], strict=True):
        assert part in line
    with pytest.raises(Missing) as error:
        trainer.run()
    assert all(line in str(error.value) for line in lines)
    assert trainer.model.lm_head.weight.is_meta
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Downstream", task="pika")], "Did you mean 'piqa'?"),
        ([node("Downstream", task="piqa", max_batches=0)], "greater than 0"),
        ([node("Downstream", task="piqa")] * 2, "two would report eval/downstream/piqa_len_norm"),
        ([node("ExactMatch")], "ExactMatch is not an evaluator"),
        ([node("Perplexity", label="c4", paths=[])], "c4 has no token files"),
    ],
)
def test_faults_in_the_config(model_of, nodes, message):
    assert message in refused("run", *job(model_of("qwen2"), override(*nodes)))


def test_the_report_shows_results_and_keeps_a_label_as_text(model_of):
    nodes = own_task(label="<script>x</script>"), token_set()
    train(model_of("qwen2"), override(*nodes), "eval_every_n_steps=1")
    page, results = Path("out/report.html").read_text("utf-8"), evaluated()
    first, last = (results[step]["eval/held/Perplexity"] for step in (1, 2))
    assert f"<th>held/Perplexity</th><td>{first:.4g} at step 1 → {last:.4g} at step 2</td>" in page
    assert "<h3>held/CrossEntropyLoss</h3>" in page
    assert "<h3>downstream/&lt;script&gt;x&lt;/script&gt;_acc</h3>" in page
    assert "<script" not in page
