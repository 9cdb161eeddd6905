"""The reference describes every public name, key and flag, as the code has them."""

import importlib
import inspect
import pkgutil
import re
import runpy
import typing
from collections import defaultdict

import pytest
from omegaconf import OmegaConf
from pages import python_names, reference_sections, spans
from paths import ROOT

import tunekit
from tunekit import bundled
from tunekit.cli import main
from tunekit.config.files import read_yaml
from tunekit.config.settings import default_values
from tunekit.recipe import Recipe

pytestmark = pytest.mark.quick

NO_DEFAULT = "no default"
PASSED_BY_THE_RECIPE = {"tokenizer", "params", "optimizer"}


def public_names():
    packages = [each.name for each in pkgutil.iter_modules(tunekit.__path__, "tunekit.") if each.ispkg]
    modules = map(importlib.import_module, ["tunekit", *packages])
    return {f"{each.__name__}.{name}": getattr(each, name) for each in modules for name in getattr(each, "__all__", ())}


def recipe_keys():
    return {name: Recipe(name).defaults or {} for name in bundled.recipe_files()}


@pytest.fixture(scope="module")
def described():
    """Keys and their defaults, by the component or recipe that the heading names. Top-level keys are under None."""
    found = defaultdict(dict)
    for heading, rows in reference_sections():
        for owner in spans(heading) or [None]:
            keys = found[owner]
            for row in (row for row in rows if "Default" in row):
                names = spans(row.get("Key") or row["Argument"])
                values = [parsed(each) for each in re.findall(r"`[^`]+`|[^`, ][^`,]*", row["Default"])]
                assert not keys.keys() & set(names), f"{names} is described twice"
                keys |= dict(zip(names, values * len(names) if len(values) == 1 else values, strict=True))
    return dict(found)


def parsed(cell):
    return OmegaConf.to_container(OmegaConf.create(f"- {cell[1:-1]}"))[0] if cell[0] == "`" else NO_DEFAULT


def defaults_of(component):
    given = [each for each in inspect.signature(component).parameters.values() if each.name[0] != "_"]
    given = given[1:] if given and given[0].name in PASSED_BY_THE_RECIPE else given
    defaults = {each.name: NO_DEFAULT if each.default is each.empty else each.default for each in given}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def test_the_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]().items():
        assert path.read_text("utf-8") == text, "Run `make reference`."


def test_the_generated_files_read_back_as_the_defaults(described):
    keys = default_values()
    assert read_yaml(bundled.find_config("defaults")) == keys
    for section in ("plan", "autotune"):
        keys |= {f"{section}.{key}": value for key, value in keys.pop(section).items()}
    assert described[None] == keys


def test_the_reference_has_every_recipe_with_its_own_keys(described):
    listed = [name for row in dict(reference_sections())["Recipes"] for name in spans(row["Recipe"])]
    assert {name: described.get(name, {}) for name in listed} == recipe_keys()


def test_the_reference_has_every_component_with_its_arguments(described):
    names = public_names()
    components = {name.rpartition(".")[2]: value for name, value in names.items()}
    headings = described.keys() - {None, *recipe_keys()}
    assert not headings - components.keys(), "The reference has a heading for what is not public."
    for name in sorted(headings):
        assert described[name] == defaults_of(components[name]), name

    covered = [*(components[name] for name in headings), *(names[name] for name in python_names())]
    missing = [name for name, value in names.items() if value not in covered]
    assert not missing, "In docs/reference.md, give a component a heading, and any other name a row under Python."


def test_the_members_that_the_reference_lists_exist():
    names = public_names()
    for name, members in python_names().items():
        # A function's members are those of what it returns.
        kind = (
            names[name]
            if isinstance(names[name], type) or not members
            else typing.get_type_hints(names[name])["return"]
        )
        for member in members:
            assert hasattr(kind, member) or member in (*inspect.get_annotations(kind), *kind.__init__.__code__.co_names)


def test_the_reference_has_every_command_with_its_flags():
    usages = [spans(row["`tunekit`"])[0] for row in dict(reference_sections())["Commands"]]
    assert {usage.split()[0]: set(re.findall(r"--[\w-]+", usage)) for usage in usages} == {
        name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        for name, command in main.commands.items()
    }
