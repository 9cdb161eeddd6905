"""What users may rely on, read from the code. Run as a script, it records what has been added."""

import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import click
from pages import python_names

import tunekit
from tunekit import bundled, launch
from tunekit.cli import main
from tunekit.config.files import read_yaml
from tunekit.config.settings import TYPES

RECORD = Path(__file__).parent / "stored" / "surface.txt"
NEVER_CALLED = {"tunekit.Batch", "tunekit.cli.main"}  # by users, so their parameters are no promise


def public_names():
    packages = [each.name for each in pkgutil.iter_modules(tunekit.__path__, "tunekit.") if each.ispkg]
    modules = map(importlib.import_module, ["tunekit", *packages])
    return {f"{each.__name__}.{name}": getattr(each, name) for each in modules for name in getattr(each, "__all__", ())}


def arguments(function):
    """The named parameters, without `self` and the private ones."""
    if isinstance(function, type) and issubclass(function, Exception):  # which have no signature
        return []
    return [
        each for each in inspect.signature(function).parameters.values() if each.name != "self" and each.name[0] != "_"
    ]


def config_keys():
    """The sections that are not components give their own keys, as `plan.shard`."""
    keys = read_yaml(bundled.DEFAULTS)
    for section in [key for key, kind in TYPES.items() if kind is dict]:
        keys |= {f"{section}.{key}": value for key, value in keys.pop(section).items()}
    return keys


def recipe_keys():
    return {name: getattr(launch.load_recipe(name), "DEFAULTS", {}) for name in bundled.recipe_files()}


def surface():
    """A line for each promise, so that an addition changes no line that was there."""
    lines, members = set(), python_names()
    for name, value in public_names().items():
        lines |= {f"name {name}"} if name in NEVER_CALLED else {*_signature(name, value)}
        for member in members.get(name, ()):
            lines |= {*_member(f"{name}.{member}", value, member)}
    lines |= {f"key {key} = {default!r}" for key, default in config_keys().items()}
    lines |= {f"key {key} takes {choice!r}" for key, kind in TYPES.items() for choice in _choices(kind)}
    for recipe, keys in recipe_keys().items():
        lines |= {*_signature(f"tunekit.recipes.{recipe}.build", launch.load_recipe(recipe).build)}
        lines |= {f"recipe {recipe}", *(f"recipe {recipe} key {key} = {default!r}" for key, default in keys.items())}
    lines |= {f"recipe {alias} is {recipe}" for alias, recipe in bundled.RECIPE_ALIASES.items()}
    lines |= {f"config {name}" for name in bundled.config_files()}
    lines |= {f"sample {path.name}" for path in bundled.SAMPLES.glob("*.jsonl")}
    for name, command in {"tunekit": main, **main.commands}.items():
        lines |= {*_command(name, command)}
    return lines


def recorded():
    return set(RECORD.read_text("utf-8").splitlines()) if RECORD.exists() else set()


def _signature(name, function):
    """Required arguments share the name's line, since one more of them breaks callers."""
    given = arguments(function)
    variadic = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    required = [variadic.get(each.kind, "") + each.name for each in given if each.default is each.empty]
    yield f"name {name}({', '.join(required)})"
    for position, each in enumerate(given, 1):
        if each.default is not each.empty:
            yield f"name {name} argument {each.name} = {each.default!r}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"name {name} argument {each.name} has position {position}"
        yield from (f"name {name} argument {each.name} takes {choice!r}" for choice in _choices(each.annotation))


def _member(name, owner, member):
    """A function's members are those of what it returns. One that is gone gives no line."""
    kind = owner if isinstance(owner, type) else typing.get_type_hints(owner)["return"]
    if callable(method := getattr(kind, member, None)):
        yield from _signature(name, method)
    elif hasattr(kind, member) or member in (*inspect.get_annotations(kind), *kind.__init__.__code__.co_names):
        yield f"name {name}"


def _choices(annotation):
    inner = typing.get_args(annotation)
    return inner if typing.get_origin(annotation) is typing.Literal else [x for each in inner for x in _choices(each)]


def _command(name, command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    needed = [each.name.upper() + "..." * (each.nargs < 0) for each in command.params if each not in options]
    yield " ".join(["command", name, *needed, *(each.opts[-1] for each in options if each.required)])
    for option in options:
        default = option.to_info_dict()["default"]
        for flag in option.opts + option.secondary_opts:
            yield f"command {name} {flag}" + ("" if option.is_flag else f" = {default!r}")
            yield from (f"command {name} {flag} takes {each!r}" for each in getattr(option.type, "choices", ()))


if __name__ == "__main__":
    before, now = recorded(), surface()
    RECORD.write_text("".join(f"{line}\n" for line in sorted(before | now)), "utf-8", newline="\n")
    print(f"Recorded {len(now - before)} new line(s) in {RECORD}.")
