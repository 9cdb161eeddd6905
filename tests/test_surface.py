"""The public surface only grows, and the reference describes all of it."""

import re
from collections import defaultdict

import pytest
from omegaconf import OmegaConf
from pages import python_names, reference_sections, spans
from surface import RECORD, arguments, config_keys, public_names, recipe_keys, recorded, surface

from tunekit.cli import main

NO_DEFAULT = "no default"
PASSED_BY_THE_RECIPE = {"tokenizer", "params", "optimizer"}


@pytest.fixture(scope="module")
def live():
    return surface()


def test_nothing_public_is_removed_or_changed(live):
    if lost := sorted(recorded() - live):
        pytest.fail(
            "Users' configs and scripts rely on these, and every release promises to keep them working:\n  "
            + "\n  ".join(lost)
            + f"\nRestore them, and add your new form beside the old. Only a line that was never released may be "
            f"deleted from {RECORD}.",
            pytrace=False,
        )


def test_every_addition_is_recorded(live):
    if added := sorted(live - recorded()):
        pytest.fail(
            "These are new, and once released they must work in every later release:\n  "
            + "\n  ".join(added)
            + "\nIf that is meant, record them: python tests/surface.py",
            pytrace=False,
        )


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
    given = arguments(component)
    given = given[1:] if given and given[0].name in PASSED_BY_THE_RECIPE else given
    defaults = {each.name: NO_DEFAULT if each.default is each.empty else each.default for each in given}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}


def test_the_reference_has_every_top_level_key_with_its_default(described):
    assert described[None] == config_keys()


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


def test_the_members_that_the_reference_lists_exist(live):
    existing = {re.match(r"name ([\w.]+)", line)[1] for line in live if line.startswith("name ")}
    assert not {f"{name}.{member}" for name, members in python_names().items() for member in members} - existing


def test_the_reference_has_every_command_with_its_flags():
    usages = [spans(row["`tunekit`"])[0] for row in dict(reference_sections())["Commands"]]
    assert {usage.split()[0]: set(re.findall(r"--[\w-]+", usage)) for usage in usages} == {
        name: {flag for each in command.params for flag in each.opts if flag.startswith("--")}
        for name, command in main.commands.items()
    }
