"""lm-eval's tasks through tunekit's model, against the harness's own Hugging Face model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers
from evaluation_sets import QUESTIONS, evaluated, node, override
from helpers import cli, job, refused, train, write_rows
from reference import hf_model

from tunekit import UserError
from tunekit.evaluation import Evaluation, LMEval

# The harness reports only sums, so these make every score and every character of a reply count.
FUNCTIONS = """
import zlib

def scores(doc, results):
    return {"score": sum(score * (n + 1) for n, (score, _) in enumerate(results)), "greedy": float(results[0][1])}

def reply(doc, results):
    return {"checksum": zlib.crc32(results[0].encode()) % 1000, "length": len(results[0])}
"""
TASKS = {
    "pick": """
output_type: multiple_choice
doc_to_text: "Q: {{context}}\\nA:"
doc_to_choice: choices
doc_to_target: gold
process_results: !function functions.scores
metric_list: [{metric: score, <<: *mean}, {metric: greedy, <<: *mean}]
""",
    "roll": """
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: "{{context * 6}}"
metric_list: [{metric: bits_per_byte}]
""",
    "say": """
output_type: generate_until
doc_to_text: context
doc_to_target: "{{choices[gold]}}"
generation_kwargs: {until: [e, " t"], max_gen_toks: 12}
process_results: !function functions.reply
metric_list: [{metric: checksum, <<: *mean}, {metric: length, <<: *mean}]
""",
}


def write_tasks():
    write_rows(QUESTIONS[:7], "rows.jsonl")
    Path("functions.py").write_text(FUNCTIONS)
    data = {"data_files": {"test": "rows.jsonl"}, "cache_dir": "datasets"}
    for name, text in TASKS.items():
        head = f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(data)}\ntest_split: test"
        Path(f"{name}.yaml").write_text(head + text.replace("<<: *mean", "aggregation: mean, higher_is_better: true"))
    return [f"{name}.yaml" for name in TASKS]


@pytest.mark.parametrize(
    ("family", "limit", "options"),
    [
        ("qwen2", 64, {}),
        ("llama3", 64, {"num_fewshot": 2, "limit": 5}),
        ("llama3", 512, {"num_fewshot": 1, "apply_chat_template": True}),
    ],
)
def test_results_match_the_harnesss_own_model(model_of, family, limit, options):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    folder, tasks = shutil.copytree(model_of(family), Path("model")), write_tasks()
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": limit}
    (folder / "config.json").write_text(json.dumps(config))
    got = Evaluation(folder, [LMEval(tasks=tasks, **options)], device="cpu", dtype="fp32").run()

    model = HFLM(hf_model(folder), tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(folder))
    manager = TaskManager(include_defaults=False)
    found = simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)["results"]
    names = ["pick/score", "pick/greedy", "roll/bits_per_byte", "say/checksum", "say/length"]
    expected = {f"eval/lm_eval/{name}": found[name.split("/")[0]][f"{name.split('/')[1]},none"] for name in names}
    assert got == pytest.approx(expected, rel=1e-5)
    assert got["eval/lm_eval/say/length"] > 0


def test_during_training_each_evaluation_draws_the_same_examples(model_of):
    evaluators = override(node("LMEval", tasks=write_tasks(), num_fewshot=2, label="two_shot"))
    train(model_of("qwen2"), evaluators, "eval_every_n_steps=1", "optimizer.lr=0")
    assert evaluated()[1] == evaluated()[2]
    assert "eval/two_shot/pick/score" in evaluated()[1]


def test_without_the_extra_a_config_is_valid_and_a_run_says_what_to_install(model_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    evaluators = override(node("LMEval", tasks=["piqa"]))
    assert cli("validate", "evaluate", evaluators).exit_code == 0
    assert "pip install 'tunekit[lm-eval]'" in refused("run", *job(model_of("qwen2"), evaluators))


def test_faults_show_before_the_weights_load(model_of):
    def fault(**arguments):
        job = Evaluation(model_of("qwen2"), [LMEval(**arguments)], device="cpu")
        with pytest.raises(UserError) as error:
            job.run()
        assert job.engine.model.lm_head.weight.is_meta
        return str(error.value)

    pick, _, say = write_tasks()
    assert "prompts of the lm-eval task pick cannot be built" in fault(tasks=pick, num_fewshot=50)
    Path(say).write_text(Path(say).read_text() + "unsafe_code: true\n")
    assert "runs code that the model writes" in fault(tasks=say)
    Path(say).write_text("task: [")
    assert "cannot load say.yaml" in fault(tasks=say)
    Path("rows.jsonl").unlink()
    message = fault(tasks=[pick, "absent.yaml"])
    assert "cannot load the data of pick.yaml" in message
    assert "no task file absent.yaml" in message


def test_a_groups_file_gives_its_tasks_and_their_mean(model_of):
    write_tasks()
    Path("all.yaml").write_text("group: both\ntask: [pick, say]\naggregate_metric_list: [{metric: length}]\n")
    got = Evaluation(model_of("qwen2"), [LMEval(tasks="all.yaml", limit=2)], device="cpu").run()
    assert got["eval/lm_eval/both/length"] == got["eval/lm_eval/say/length"]
    assert "eval/lm_eval/pick/score" in got
