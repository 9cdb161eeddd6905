"""A recipe's file. Its own keys are read without running it, so that a config's mistakes need not wait for torch."""

import ast
import importlib.util
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import ModuleType
from typing import Any

from tunekit import bundled
from tunekit.errors import UserError


class Recipe:
    """`name` is that of a bundled recipe, or a path."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, bundled.find_recipe(name)
        self.is_bundled = self.path.parent == bundled.RECIPES
        if self.path.suffix != ".py":
            raise UserError(f"{self.path} is not a recipe. A recipe is a .py file; a config goes after --config.")

    @cached_property
    def defaults(self) -> Mapping[str, Any] | None:
        """The recipe's `DEFAULTS`. Only those that are not one plain literal need the file to run."""
        with suppress(OSError, SyntaxError, ValueError):
            tree = ast.parse(self.path.read_bytes())
            names = [getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "name", "asname")]
            if not {"DEFAULTS", "*"} & set(names):
                return None
            for node in tree.body if names.count("DEFAULTS") == 1 and "*" not in names else ():
                match node:
                    case ast.Assign([ast.Name("DEFAULTS")], value) | ast.AnnAssign(ast.Name("DEFAULTS"), _, value):
                        return ast.literal_eval(value or "")
        return getattr(self.module, "DEFAULTS", None)

    @cached_property
    def module(self) -> ModuleType:
        spec = importlib.util.spec_from_file_location(f"tunekit_recipe_{self.path.stem}", self.path)
        assert spec
        assert spec.loader
        if not self.is_bundled:
            sys.path.append(str(self.path.parent.resolve()))  # like any script, it may import its neighbours
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except ModuleNotFoundError as error:
            if error.name != "torchtune":
                raise
            raise UserError(
                f"{self.path} is one of torchtune's recipes, which need torchtune. Run its config with the bundled "
                "recipe of the same name, or carry your changes over to a copy: `tunekit cp lora_single_device .`"
            ) from error
        if not callable(getattr(module, "build", None)):
            raise UserError(
                f"{self.path} has no function build(cfg). `tunekit cp lora_single_device .` gives one to edit."
            )
        return module
