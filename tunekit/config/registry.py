"""Builds components from their dotted paths, and checks a node's arguments against the component's signature."""

import difflib
import inspect
import os
import pkgutil
import sys
import typing
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from tunekit.config.node import COMPONENT, join, leaves, path_of
from tunekit.errors import UserError, suggest

# Recipes offer these to a component, which gets them only if its signature names them and its node does not.
OFFERED = frozenset({"num_training_steps", "start_date"})


def instantiate(node: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the node's `_component_` with `args`, the node's other keys and `kwargs`.

    Nested components are built first. A list gives a list, and null gives None.
    """
    if node is None:
        return None
    if isinstance(node, list):
        return [instantiate(item, *args, **kwargs) for item in node]
    component, arguments = _read(node, supplied=len(args), given=set(kwargs))
    wanted = {name for name in _named_parameters(component) if arguments.get(name) is None}
    kwargs = {name: value for name, value in kwargs.items() if name in wanted or name not in OFFERED}
    return component(*args, **{name: _build(value) for name, value in arguments.items()} | kwargs)


def check_components(value: Any, supplied: int | None = 0) -> None:
    """Check every component at or below `value`, without building any.

    `supplied` counts the positional arguments that the recipe passes; None means that this is not known.
    """
    if isinstance(value, list):
        for item in value:
            check_components(item, supplied)
    elif isinstance(value, Mapping):
        if COMPONENT in value:
            _read(value, supplied, given=set(OFFERED))
        elif misspelt := difflib.get_close_matches(
            COMPONENT, [k for k in map(str, value) if k != k.strip("_")], 1, 0.8
        ):
            raise UserError(f"Unknown key '{join(path_of(value), misspelt[0])}'. Did you mean '{COMPONENT}'?")
        for item in value.values():
            check_components(item)


def check_arguments(
    component: Callable[..., Any], node: Mapping[str, Any], supplied: int | None = 0, given: set[str] | None = None
) -> dict[str, Any]:
    """The node's arguments, checked by name and converted to the types that the component declares."""
    path, title = path_of(node), node.get(COMPONENT) or path_of(node)
    try:
        taken = _signature(component).bind_partial(*range(supplied or 0)).arguments
    except TypeError:
        raise UserError(f"{path}: {title} must take {supplied} positional argument(s) from the recipe.") from None
    parameters = {name: each for name, each in _named_parameters(component).items() if name not in taken}
    hints = _type_hints(component)
    arguments = {name: node[name] for name in node if name != COMPONENT}
    for name, value in arguments.items():
        if name not in parameters:
            if name in taken or not _takes_any_keyword(component):
                options = parameters.keys() - OFFERED
                advice = suggest(name, options) if options else "Remove it."
                raise UserError(f"Unknown key '{join(path, name)}': {title} has no such argument. {advice}")
        elif name in hints and value is not parameters[name].default and not _holds_component(value):
            arguments[name] = check_type(_build(value), hints[name], join(path, name))
    for name, parameter in parameters.items():
        if supplied is not None and parameter.default is parameter.empty and name not in {*arguments, *(given or ())}:
            raise UserError(f"{title} needs the argument '{name}'. Set {join(path, name)}.")
    return arguments


def check_type(value: Any, annotation: Any, path: str) -> Any:
    """The value, converted to the annotation's type where nothing is lost by that."""
    # A float has lost its spelling (1.10, 1e3), so it cannot stand for text.
    exact = not any(isinstance(leaf, float) for _, leaf in leaves(value))
    settings = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=exact)
    try:
        # Inside a tuple, since pydantic refuses settings for a bare dataclass.
        adapter = TypeAdapter(tuple[annotation], config=settings)
    except Exception:  # a type that pydantic cannot check, such as a Protocol; its errors share no base class
        return value
    try:
        converted = adapter.validate_python((value,))[0]
    except ValidationError as error:
        raise UserError(_type_fault(error, value, path)) from None
    if isinstance(value, bool) and type(converted) in (int, float):
        raise UserError(f"{path} cannot be {value!r}: it should be a number.")
    return converted


def _type_fault(error: ValidationError, value: Any, path: str) -> str:
    faults = error.errors()
    if choices := next((fault for fault in faults if fault["type"] == "literal_error"), None):
        valid = [option.strip(" '") for option in choices["ctx"]["expected"].replace(" or ", ", ").split(",")]
        return f"{path}: {choices['input']!r} is not allowed. {suggest(choices['input'], valid)}"
    fault = max(faults, key=lambda fault: len(fault["loc"]))  # of a union's types, the one that fitted furthest
    expected = fault["msg"].replace("Input", "it" if fault["input"] == value else repr(fault["input"]), 1)
    advice = ""
    if fault["type"] in ("list_type", "tuple_type"):
        expected = "it should be a list, such as [a, b]"
    elif fault["type"] == "missing" and isinstance(value, list):
        expected = "it has too few items"
    elif value == "None":
        advice = " For no value, write null."
    elif fault["type"] == "string_type" and fault["input"] is not None:
        advice = " If it is meant as text, put it in quotes."
    return f"{path} cannot be {value!r}: {expected[0].lower()}{expected[1:]}.{advice}"


def locate(dotted: str, path: str) -> Callable[..., Any]:
    """Import what a dotted path names. Modules in the working directory count."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    first, *rest = dotted.split(".")
    if not all(part.isidentifier() for part in (first, *rest)) or os.path.isfile(dotted):
        raise UserError(
            f"{path}: '{dotted}' is not a dotted path such as torch.optim.AdamW. "
            "Data files go in dataset.data_files, and a model's name or folder in base_model."
        )
    found = _import(first, path)
    if found is None:
        nearby = ["torch", "tunekit", *(module.name for module in pkgutil.iter_modules([str(Path.cwd())]))]
        advice = suggest(first, nearby)
        raise UserError(f"{path}: no module '{first}' is installed or lies in the working directory. {advice}")
    reached = first
    for part in rest:
        child = getattr(found, part, None)
        if child is None and hasattr(found, "__path__"):
            child = _import(f"{reached}.{part}", path)
        if child is None:
            raise UserError(f"{path}: {reached} has no '{part}'. {suggest(part, _members(found))}")
        found, reached = child, f"{reached}.{part}"
    if not callable(found):
        advice = suggest(dotted, [f"{dotted}.{name}" for name in _members(found)]) if inspect.ismodule(found) else ""
        raise UserError(f"{path}: {dotted} is not a class or a function. {advice}".rstrip())
    return typing.cast(Callable[..., Any], found)


def _read(node: Any, supplied: int | None, given: set[str]) -> tuple[Callable[..., Any], dict[str, Any]]:
    if not isinstance(node, Mapping) or not isinstance(node.get(COMPONENT), str):
        name = path_of(node) or repr(node)
        raise UserError(f"{name} needs a '{COMPONENT}' key with the dotted path of a class or a function.")
    component = locate(node[COMPONENT], join(path_of(node), COMPONENT))
    return component, check_arguments(component, node, supplied, given)


def _build(value: Any) -> Any:
    if isinstance(value, list):
        return [_build(item) for item in value]
    if isinstance(value, Mapping):
        return instantiate(value) if COMPONENT in value else {key: _build(item) for key, item in value.items()}
    return value


def _holds_component(value: Any) -> bool:
    return any(COMPONENT in keys for keys, _ in leaves(value))


def _import(module: str, path: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name == module:
            return None
        fix = ' A dataset can do without: see "Items of tokens and labels" in docs/data.md.' * (
            error.name == "torchtune"
        )
        raise UserError(f"{path}: {module} needs the module '{error.name}', which is not installed.{fix}") from error


def _members(owner: Any) -> list[str]:
    submodules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    names = getattr(owner, "__all__", None) or dir(owner)
    return [name for name in (*names, *submodules) if not name.startswith("_")]


def _signature(component: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(component)
    except ValueError:  # some built-ins have no signature, so anything goes
        return inspect.signature(lambda *args, **kwargs: None)


def _named_parameters(component: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = _signature(component).parameters
    return {name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}


def _takes_any_keyword(component: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _signature(component).parameters.values())


def _type_hints(component: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(
            component.__init__ if inspect.isclass(component) else component, include_extras=True
        )
    except (AttributeError, NameError, TypeError):  # names imported for type checkers alone
        return {}
