"""Reads YAML, applies command-line overrides and resolves `${...}`, all on plain dicts."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tunekit import bundled
from tunekit.config.node import COMPONENT
from tunekit.errors import UserError, suggest
from tunekit.text import read_text

MAX_YAML_NODES = 10_000  # with aliases expanded
MAX_YAML_DEPTH = 32


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    with _explained(str(path)):
        _check_outline(text, path)
        values = OmegaConf.to_container(OmegaConf.load(io.StringIO(text), max_yaml_expanded_nodes=MAX_YAML_NODES))
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> None:
    """Apply `key=value` and `~key`, in order."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not re.fullmatch(r"~?\w[\w.]*", key) or key.startswith("~") == bool(equals):
            raise UserError(f"'{override}' is not an override. Write key=value to set a key, or ~key to remove one.")
        parent, last = _descend(values, key.removeprefix("~"), create=bool(equals))
        if equals:
            value = _parse_value(override, text)
            current = parent[last] if isinstance(parent, list) else parent.get(last)
            if isinstance(value, str) and isinstance(current, dict) and COMPONENT in current:
                current[COMPONENT] = value  # as in torchtune, the other arguments stay
            else:
                parent[last] = value
        elif isinstance(parent, list) or last in parent:
            del parent[last]
        else:
            raise UserError(f"{override}: the config has no such key to remove. {suggest(last, parent)}")


def resolve(values: dict[str, Any], origin: str) -> dict[str, Any]:
    OmegaConf.register_resolver("numbered", _numbered, replace=True, use_cache=True)
    OmegaConf.register_resolver("sample", _sample, replace=True)
    with _explained(origin):
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True, throw_on_missing=True)
    return dict(resolved)


def variables(values: dict[str, Any]) -> set[str]:
    """The top-level keys that some `${...}` refers to."""
    return set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*([\w-]+)", repr(values)))


def _check_outline(text: str, path: Path) -> None:
    """Look at the parser's events, which need no recursion, before anything is built from them."""
    depth, has_keys = 0, False
    for event in yaml.parse(text, yaml.SafeLoader):
        has_keys |= depth == 0 and isinstance(event, yaml.MappingStartEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_YAML_DEPTH:
            raise UserError(f"{path} is nested more than {MAX_YAML_DEPTH} levels deep. Flatten it.")
    if not has_keys:
        raise UserError(f"{path} is not a config: it must hold `key: value` lines. `tunekit ls` lists examples.")


def _descend(values: dict[str, Any], key: str, *, create: bool) -> tuple[Any, Any]:
    """The dict or list that holds a dotted key, and the key or index within it."""
    parts = key.split(".")
    parent: Any = values
    for depth, part in enumerate(parts):
        name: str | int = part
        if isinstance(parent, list) and part.isdigit() and int(part) < len(parent):
            name = int(part)
        elif not isinstance(parent, dict):
            shape = f"a list of {len(parent)}, numbered from 0" if isinstance(parent, list) else repr(parent)
            raise UserError(f"Cannot reach '{key}': '{'.'.join(parts[:depth])}' is {shape}.")
        if depth < len(parts) - 1:
            if isinstance(parent, dict) and parent.get(name) is None:
                if not create:
                    raise UserError(f"~{key}: the config has no '{part}'. {suggest(part, parent)}")
                parent[name] = {}
            parent = parent[name]
    return parent, name


def _parse_value(override: str, text: str) -> Any:
    if text == "None":
        return None
    if text.startswith(("[", "{", "'", '"')) or not re.search(r"[:#\n]|^[-?!&*%@`|>]\D", text):
        with _explained(f"The override '{override}'"):
            return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    return text  # a sentence or a glob, which YAML would cut at '#' or read as a mapping or an alias


@contextmanager
def _explained(origin: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(" See https")[0]
        raise UserError(f"{origin}{line}: not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: not valid YAML: {error}") from error
    except OmegaConfBaseException as error:
        key = f", key '{error.full_key}'" if error.full_key else ""
        raise UserError(f"{origin}{key}: {str(error).splitlines()[0]}") from error


def _numbered(parent: Any) -> str:
    """The next free folder below `parent`: 001, 002, ..."""
    folder = Path(str(parent)).expanduser()
    taken = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
    return str(folder / f"{max(taken, default=0) + 1:03}")


def _sample(name: Any) -> str:
    samples = {path.name: path for path in bundled.SAMPLES.glob("*.jsonl")}
    if name not in samples:
        raise UserError(f"there is no bundled sample '{name}'. {suggest(name, samples)}")
    return str(samples[name])
