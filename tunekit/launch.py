"""From a recipe's name and a config's name to a run that is ready to start."""

import copy
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tunekit import bundled
from tunekit.compat import torchtune
from tunekit.config import Config, files, settings
from tunekit.config.node import unread_keys
from tunekit.errors import UserError
from tunekit.terminal import note


def load_config(
    path: str | Path, overrides: Iterable[str] = (), *, defaults: Mapping[str, Any] | None = None
) -> Config:
    """Load and check a config: a file or a bundled name, native or torchtune's.

    `overrides` are `key=value` and `~key` strings. `defaults` adds a recipe's own top-level keys.
    """
    return _load(path, overrides, _defaults(defaults))[0]


def load_recipe(name: str) -> ModuleType:
    path = bundled.find_recipe(name)
    spec = importlib.util.spec_from_file_location(f"tunekit_recipe_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a recipe. A recipe is a .py file; a config goes after --config.")
    if path.parent != bundled.RECIPES:
        sys.path.append(str(path.parent.resolve()))  # like any script, it may import its neighbours
    recipe = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(recipe)
    if not callable(getattr(recipe, "build", None)):
        raise UserError(f"{path} has no function build(cfg). `tunekit cp lora_single_device .` gives one to edit.")
    return recipe


def build(recipe_name: str, config: str, overrides: Iterable[str]) -> Any:
    """What the recipe builds from the config. A setting that would be ignored is an error."""
    recipe = load_recipe(recipe_name)
    defaults = _defaults(getattr(recipe, "DEFAULTS", None))
    cfg, chosen = _load(config, overrides, defaults)
    run = recipe.build(cfg)
    if ignored := chosen.intersection(unread_keys(cfg)):
        raise UserError(f"The recipe {recipe_name} never reads '{min(ignored)}'. Remove it, or read it in the recipe.")
    if not callable(getattr(run, "run", None)):
        raise UserError(f"build(cfg) in {recipe_name} must return a Trainer, or something else with a run() method.")
    return run


def _defaults(recipe_defaults: Mapping[str, Any] | None) -> dict[str, Any]:
    return files.read_yaml(bundled.DEFAULTS) | copy.deepcopy(dict(recipe_defaults or {}))


def _load(name: str | Path, overrides: Iterable[str], defaults: dict[str, Any]) -> tuple[Config, set[str]]:
    """The config, and the keys that the user chose for the recipe to read."""
    path = bundled.find_config(str(name))
    values = files.read_yaml(path)
    variables = files.variables(values)  # an override may replace a variable's only use
    files.apply_overrides(values, overrides)
    variables |= files.variables(values)
    foreign = torchtune.is_torchtune(values)
    settings.check_keys(values, {*defaults, *variables, *(torchtune.KEYS if foreign else ())})
    chosen = {key for key, value in values.items() if key in defaults and value != defaults[key]}

    if foreign:
        defaults = defaults | torchtune.DEFAULTS
    values = files.resolve(settings.with_defaults(values, defaults), str(path))
    values, notes = torchtune.translate(values)
    cfg = settings.settle({key: value for key, value in values.items() if key in defaults})
    _check_base_model(values)
    for message in notes:
        note(message)
    return cfg, chosen - variables - settings.CONSUMED


def _check_base_model(values: dict[str, Any]) -> None:
    base = values["base_model"]
    if base is not None and str(base) not in str([values[key] for key in settings.COMPONENTS]).replace("\\\\", "\\"):
        raise UserError(
            f"base_model={base} would have no effect, because nothing in this config refers to ${{base_model}}. "
            "Change the paths under model, tokenizer and checkpointer instead."
        )
