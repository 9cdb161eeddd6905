"""Finds the recipes, configs and sample data that ship with tunekit."""

import os
from importlib.resources import files
from pathlib import Path

from tunekit.errors import UserError, suggest

CONFIGS = Path(str(files("tunekit.configs")))
RECIPES = Path(str(files("tunekit.recipes")))
DEFAULTS = CONFIGS / "defaults.yaml"
SAMPLES = CONFIGS / "samples"

RECIPE_ALIASES = {"lora_finetune_single_device": "lora_single_device"}  # torchtune's names


def recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("[!_]*.py"))}


def config_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    return _find(RECIPE_ALIASES.get(name, name), ".py", "recipe", recipe_files())


def find_config(name: str) -> Path:
    return _find(name, ".yaml", "config", config_files())


def _find(name: str, suffix: str, kind: str, bundled: dict[str, Path]) -> Path:
    """A file of the user's wins over a bundled one of the same name."""
    for path in map(os.path.expanduser, (name, name + suffix)):
        if os.path.isfile(path):
            return Path(path)
    stem = name.removesuffix(suffix)
    if stem not in bundled:
        raise UserError(f"There is no file or bundled {kind} named '{name}'. {suggest(stem, bundled)}")
    return bundled[stem]
