"""Config files, overrides, variables and components."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from helpers import job, refused

from tunekit import Config, UserError, bundled, instantiate, load_config

pytestmark = pytest.mark.quick

NAME = "qwen2_5_3b_lora"
TEXT = bundled.find_config(NAME).read_text("utf-8")
PARTS = """
from dataclasses import dataclass
from typing import Protocol

class Sized(Protocol):
    def size(self): ...

def anything(**arguments):
    return arguments

def rows(tokenizer, *rest, limit: int = 1):
    return limit

def no_tokenizer():
    pass

def dated(start_date=None):
    return start_date

@dataclass
class Box:
    width: int
    label: str = ""
    inner: Sized = None
"""


@pytest.fixture(autouse=True)
def _parts(_isolated):
    """A module of the user's in the working directory."""
    Path("parts.py").write_text(PARTS)


def load(*overrides):
    return load_config(NAME, overrides)


def write(text):
    Path("mine.yaml").write_text(text, "utf-8")
    return "mine.yaml"


def same(first, second):
    """Equal in type too, since 1 == 1.0 == True."""
    return repr(first) == repr(second)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("None", None), ("null", None), ("", None), ("false", False), ("True", True)],
        *[("1e-4", 1e-4), ("-3", -3), ("0", 0), ("10_000", 10_000), (".5", 0.5), ("'1e3'", "1e3"), ('"None"', "None")],
        ("[a, 1, 3e-4, [null]]", ["a", 1, 3e-4, [None]]),
        ("{a: {b: 007}}", {"a": {"b": "007"}}),
        *[("[]", []), ("{}", {}), ("${epochs}", 1), ("${dtype}/x: y", "auto/x: y"), (r"\${dtype}", "${dtype}")],
    ],
)
def test_an_override_is_typed(text, expected):
    cfg = load("hooks=[{_component_: parts.anything}]", f"hooks.0.value={text}")
    assert same(instantiate(cfg.hooks)[0]["value"], expected)


@pytest.mark.parametrize(
    "text",
    [
        *["007", "010", "12:30", "2024_01_05", "2024-01-05", "0x1F", "train[:95%]", "a=b=c", "Rule: say #1", "*.jsonl"],
        *["[old] my data/a [1].json", r"C:\new\table.csv", "{question}", "Q: {q}\nA:", " padded ", "- item", "é中"],
        *["{{ bos_token }}{% for m in messages %}{% endfor %}", "'Tis so", "@home", "="],
    ],
)
def test_text_in_an_override_stays_as_typed(text):
    assert load(f"dataset.new_system_prompt={text}").dataset.new_system_prompt == text


@pytest.mark.parametrize("name", ["007", "1e3", "1.10", "2026", "no", "a [1] b"])
def test_a_folder_keeps_its_name(name):
    assert load(f"output_dir={name}").output_dir == name
    assert load(f"base_model={name}").model.source == name
    assert load_config(write(TEXT.replace("${numbered:runs/qwen2_5_3b_lora}", name))).output_dir == name


def test_overrides_apply_in_order_and_reach_into_lists():
    cfg = load("epochs=5", "epochs=010", "model.lora_attn_modules.1=k_proj", "~model.lora_attn_modules.0")
    assert (cfg.epochs, cfg.model.lora_attn_modules) == (10, ["k_proj", "output_proj"])


def test_a_removed_key_falls_back_on_its_default():
    cfg = load("~optimizer.fused", "~lr_scheduler", "~device")
    assert ("fused" in cfg.optimizer, cfg.lr_scheduler, cfg.device) == (False, None, "auto")


def test_a_dotted_path_replaces_the_component_and_a_mapping_the_node():
    expected = {"_component_": "torch.optim.SGD", "lr": 3e-4, "weight_decay": 0.01, "fused": True}
    assert load("optimizer=torch.optim.SGD").optimizer.to_dict() == expected
    assert load("optimizer={_component_: torch.optim.SGD}").optimizer.to_dict() == {"_component_": "torch.optim.SGD"}


def test_a_dotted_path_fills_an_empty_place():
    cfg = load("metric_logger=tunekit.training.WandBLogger", "metric_logger.name=7", "hooks=[parts.anything]")
    assert cfg.metric_logger.to_dict() == {"_component_": "tunekit.training.WandBLogger", "name": 7}
    assert instantiate(cfg.hooks) == [{}]


def test_a_component_can_refer_to_another():
    cfg = load("dataset_val={_component_: parts.rows}", "dataset_val=${dataset}")
    assert cfg.dataset_val.to_dict() == cfg.dataset.to_dict()


def test_an_override_extends_a_default_section():
    cfg = load("profiler.enabled=true", "plan.recompute=layer")
    assert cfg.profiler.to_dict() == {"_component_": "tunekit.training.Profiler", "enabled": True}
    assert (cfg.plan.recompute, cfg.plan.share_prefixes) == ("layer", True)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("epoch=2", "Unknown key 'epoch'. Did you mean 'epochs'?"),
        ("lr=1e-4", "Did you mean 'optimizer.lr'?"),
        ("numbered=3", "Unknown key 'numbered'"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("optimizer.weight_decy=1", "Did you mean 'weight_decay'?"),
        ("optimizer.params=1", "Unknown key 'optimizer.params'"),
        ("optimizer=torch.optim.adamW", "Did you mean 'AdamW'?"),
        ("optimizer=torhc.optim.AdamW", "Did you mean 'torch'?"),
        ("optimizer=torch.optim.adamw", "not a class or a function. Did you mean 'torch.optim.adamw.AdamW'?"),
        ("model=Qwen/Qwen3-0.6B", "base_model"),
        ("dataset=parts.py", "dataset.data_files"),
        ("dataset={_component_: parts.no_tokenizer}", "dataset: parts.no_tokenizer must take 1 positional"),
        ("plan.recompte=layer", "Did you mean 'recompute'?"),
        ("plan.recompute=layers", "Did you mean 'layer'?"),
        ("model.lora_attn_modules=[q_proj,v_prj]", "'v_prj' is not allowed. Did you mean 'v_proj'?"),
        ("dataset.column_map.promt=q", "Did you mean 'prompt'?"),
        ("hooks=[{_component_: parts.Box, width: 1, inner: {_component_: parts.Box, widht: 1}}]", "0.inner.widht"),
        ("hooks=[{_component_: parts.anything, a: [{_compnent_: parts.Box}]}]", "Did you mean '_component_'?"),
        ("hooks=[parts.Box]", "Set hooks.0.width"),
        ("~optimizer.fusd", "Did you mean 'fused'?"),
        ("~optimiser.lr", "Did you mean 'optimizer'?"),
        ("~model", "no 'model'"),
        ("~optimizer._component_", "'optimizer' must hold a '_component_'"),
        ("epochs", "not an override"),
        ("~epochs=1", "not an override"),
        ("optimizer..lr=1", "not an override"),
        ("epochs.x=1", "'epochs' is 1"),
        ("model.lora_attn_modules.3=k_proj", "a list of 3"),
        ("model.lora_attn_modules=[q_proj]]", "The override 'model.lora_attn_modules=[q_proj]]'"),
        ("model.lora_attn_modules=q_proj", "it should be a list"),
        ("optimizer.betas=[0.9]", "too few items"),
        ("epochs=0", "epochs cannot be 0: it should be greater than 0"),
        ("epochs=1.5", "epochs cannot be 1.5"),
        ("epochs=true", "epochs cannot be True"),
        ("shuffle=maybe", "shuffle cannot be 'maybe'"),
        ("val_fraction=1", "less than 1"),
        ("dtype=bfloat16", "Did you mean 'bf16'?"),
        ("start_date=31/01/2026", "start_date cannot be"),
        ("config_version=2", "Upgrade"),
        ("optimizer.lr=0,001", "optimizer.lr cannot be '0,001'"),
        ("model.lora_rank=-1", "model.lora_rank cannot be -1"),
        ("dataset.data_files=1.10", "put it in quotes"),
        ("output_dir=${base_modl}", "base_modl"),
        ("output_dir=${output_dir}", "key 'output_dir'"),
        ("output_dir=${oops", r"write '\${'"),
        ("output_dir=???", "key 'output_dir': it has no value"),
        ("output_dir=${numberd:runs}", "numberd"),
        ("dataset.data_files=${sample:request.jsonl}", "Did you mean 'requests.jsonl'?"),
        pytest.param("plan=" + "[" * 500 + "]" * 500, "levels deep", id="deep value"),
        pytest.param("plan" + ".a" * 2000 + "=1", "levels deep", id="deep key"),
    ],
)
def test_a_bad_override_is_refused(override, expected):
    assert expected in refused("validate", NAME, override)


def laughs(template):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template % ', '.join([f'*a{n}'] * 9)}\n" for n in range(12)
    )


BAD_FILES = {
    "top-level key": (TEXT + "sed: 1", "Did you mean 'seed'?"),
    "argument": (TEXT.replace("lora_rank", "lora_rnak"), "Did you mean 'lora_rank'?"),
    "component key": (TEXT.replace("_component_: torch", "_component: torch"), "Did you mean '_component_'?"),
    "number as key": (TEXT.replace("lora_rank", "1"), "Unknown key 'model.1'"),
    "python's None": (TEXT + "max_steps: None", "write null"),
    "twice": ("epochs: 1\nseed: 0\nepochs: 2", "mine.yaml, lines 1 and 3: the key 'epochs' is given twice"),
    "twice, nested": ("hooks:\n- a: 1\n  a: 1", "lines 2 and 3"),
    "alias bomb": (laughs("[%s]"), "mine.yaml holds over 10,000 values"),
    "merge bomb": (laughs("{<<: [%s]}"), "mine.yaml holds over 10,000 values"),
    "alias cycle": ("a: &a [*a]", "mine.yaml is nested more than 32"),
    "alias chain": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(99)), "nested more than"),
    "deep": ("a: " + "[" * 100_000, "mine.yaml is nested more than 32"),
    "empty": ("# nothing\n", "mine.yaml is not a config"),
    "list": ("- a", "mine.yaml is not a config"),
    "no-break space": ("a: 1\nb:\xa02\nc: 3", "Line 2 has a no-break space"),
    "code fence": ("```yaml\na: 1\n```", "Remove the ``` lines"),
    "tab": ("model:\n\tsource: x", "spaces in place of tabs"),
    "backslash": (r'output_dir: "C:\Users"', "single quotes"),
    "indent": ("a: 1\n  b: 2", "mine.yaml, line 2: not valid YAML"),
    "two documents": ("a: 1\n---\nb: 2", "expected a single document"),
    "python tag": ("a: !!python/name:os.getcwd ''", "mine.yaml, line 1"),
    "control character": ("a: \x01", "mine.yaml: not valid YAML"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused(case):
    text, expected = BAD_FILES[case]
    assert expected in refused("validate", write(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    Path("my config [1].YAML").write_text(TEXT, encoding, newline="\r\n")
    assert load_config("my config [1].YAML", ["seed=0"]).to_dict() == load("seed=0").to_dict()


def test_an_override_leaves_the_other_uses_of_an_anchor_alone():
    text = TEXT.replace("dataset:\n", "dataset: &data\n") + "dataset_val: [*data, {<<: *data, split: test}]"
    cfg = load_config(write(text), ["dataset.train_on_input=true"])
    assert [each.train_on_input for each in (cfg.dataset, *cfg.dataset_val)] == [True, False, False]
    assert cfg.dataset_val[1].split == "test"


@pytest.mark.parametrize("override", ["model.lora_rnak=4", "optimizer.betas=[0.9]", "optimizer.lr=-1"])
def test_a_mistake_shows_before_any_weights_load(model_of, override):
    folder = shutil.copytree(model_of("qwen3"), "model")
    Path(folder, "model.safetensors").write_text("not weights")
    assert "model.safetensors" in refused("run", *job(folder))
    message = refused("run", *job(folder, override))
    assert override.partition(".")[0] in message
    assert "safetensors" not in message
    assert not Path("out").exists()


def test_variables_resolve_after_overrides(monkeypatch):
    monkeypatch.setenv("MY_ROOT", "scratch")
    text = TEXT.replace("lora_rank: 8", "lora_rank: ${my-rank}").replace("alpha: 16", "alpha: ${.lora_rank}")
    name = write(text + "my-rank: 4\npaths: {root: '${oc.env:MY_ROOT}'}\nseed: ${oc.select:other,3}")
    cfg = load_config(name, ["my-rank=2", "output_dir=${paths.root}/r${my-rank}"])
    assert (cfg.model.lora_rank, cfg.model.lora_alpha, cfg.output_dir, cfg.seed) == (2, 2, "scratch/r2", 3)
    assert load_config(name, ["~paths", "model.lora_rank=1", "other=5"]).seed == 5
    assert "Unknown key 'paths'" in refused("validate", name)
    assert "Did you mean 'model.lora_rank'?" in refused("validate", name, "~paths", "lora_rank=1")
    assert "Unknown key 'paths'" in refused("validate", name, r"output_dir=\${paths}")


def test_numbered_is_one_folder_past_the_highest():
    for name in ("002", "010", "notes"):
        Path("my runs [1]", name).mkdir(parents=True)
    cfg = load("output_dir=${numbered:'my runs [1]'}", "profiler.output_dir=${output_dir}/p")
    assert (cfg.output_dir, cfg.profiler.output_dir) == ("my runs [1]/011", "my runs [1]/011/p")


def test_nested_components_are_built_first_and_arguments_converted():
    inner = {"_component_": "parts.Box", "width": "2", "label": 7}
    extra = {"_component_": "parts.anything", "boxes": [inner], "plain": {"n_components": 1}}
    box = instantiate({"_component_": "parts.Box", "width": 1, "inner": extra}, label="given")
    assert (box.width, box.label, box.inner["plain"]) == (1, "given", {"n_components": 1})
    assert vars(box.inner["boxes"][0]) == {"width": 2, "label": "7", "inner": None}


def test_an_argument_whose_name_resembles_component_is_allowed():
    assert load("hooks=[{_component_: parts.anything, a: {n_components: 2}}]").hooks[0].a.n_components == 2


def test_a_type_that_cannot_be_checked_is_passed_on():
    assert instantiate({"_component_": "parts.Box", "width": 1, "inner": 5}).inner == 5


def test_instantiate_passes_positional_arguments():
    optimizer = instantiate(load("optimizer.betas=[0.8,0.9]").optimizer, [torch.nn.Parameter(torch.ones(1))])
    assert (type(optimizer), optimizer.defaults["betas"]) == (torch.optim.AdamW, (0.8, 0.9))
    assert instantiate([{"_component_": "parts.rows", "limit": 3}, None], "tokenizer", "more") == [3, None]


def test_an_offered_argument_goes_only_where_it_is_named_and_not_set():
    assert instantiate({"_component_": "parts.anything"}, start_date="offered") == {}
    assert instantiate({"_component_": "parts.dated"}, start_date="offered") == "offered"
    assert instantiate({"_component_": "parts.dated", "start_date": "set"}, start_date="offered") == "set"


def test_a_module_that_needs_a_missing_one_names_it():
    Path("needy.py").write_text("import not_installed_anywhere")
    assert "needy needs the module 'not_installed_anywhere'" in refused("validate", NAME, "loss=needy.Loss")


def test_a_config_is_read_only_and_names_what_it_lacks():
    cfg = Config({"a": [{"rank": 1}]})
    with pytest.raises(UserError, match=r"no key 'a\.0\.rnak'\. Did you mean 'rank'"):
        _ = cfg.a[0].rnak
    with pytest.raises(UserError, match="read-only"):
        cfg.a = 2
    cfg.to_dict()["a"].clear()
    assert (cfg.get("b", 3), getattr(cfg, "b", 4), copy.deepcopy(cfg)["a"][0].rank) == (3, 4, 1)


def test_call_passes_the_keys_that_a_signature_names():
    def build(first, seed, *rest, epochs=0, other="own", **more):
        return first, seed, rest, epochs, other, more

    cfg = Config({"first": 1, "seed": 2, "epochs": 3, "rest": 4, "more": 5, "unused": 6})
    assert cfg.call(build, "given") == ("given", 2, (), 3, "own", {})
    assert cfg.call(build, epochs=None) == (1, 2, (), None, "own", {})


def test_a_base_model_that_nothing_uses_is_refused():
    name = write(TEXT.replace("${base_model}", "Qwen/Qwen2.5-3B-Instruct-AWQ"))
    assert "would have no effect" in refused("validate", name)
    assert load_config(name, ["~base_model"]).base_model is None


def test_a_spelt_out_name_points_to_its_initials():
    assert "Did you mean 'lr'" in refused("validate", "qwen2_5_3b_lora", "optimizer.learning_rate=1")
