"""A resolved config, as recipes read it."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from tunekit.errors import UserError, suggest

COMPONENT = "_component_"
Result = TypeVar("Result")


class MissingKeyError(UserError, AttributeError, KeyError):
    """Also an AttributeError and a KeyError, so that `getattr` and `get` can fall back on a default."""

    __str__ = UserError.__str__


class Config(Mapping[str, Any]):
    """Read-only settings, by attribute or by key. A node knows its dotted path, so errors can name it."""

    def __init__(self, values: Mapping[str, Any], _path: str = "") -> None:
        self._values = values
        self._path = _path
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        path = join(self._path, key)
        if key not in self._values:
            raise MissingKeyError(f"The config has no key '{path}'. {suggest(key, self._values)}")
        self._read.add(key)
        return _wrap(self._values[key], path)

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") and key != COMPONENT:
            raise AttributeError(key)
        return self[key]

    def __setattr__(self, key: str, value: Any) -> None:
        if not key.startswith("_"):
            raise UserError(f"A loaded config is read-only. Pass '{join(self._path, key)}=...' as an override.")
        super().__setattr__(key, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Config({self._values!r})"

    def pick(self, *keys: str) -> dict[str, Any]:
        """Some keys with their values, to pass on as keyword arguments."""
        return {key: self[key] for key in keys}

    def call(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
        """Call a function or a class. Its parameters that are not given here take the keys of the same names."""
        signature = inspect.signature(function)
        given = signature.bind_partial(*args, **kwargs).arguments
        named = [
            each
            for each in signature.parameters.values()
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        return function(
            *args, **kwargs, **self.pick(*(each.name for each in named if each.name in self._values.keys() - given))
        )

    def to_dict(self) -> dict[str, Any]:
        """A copy made of plain dicts and lists."""
        return copy.deepcopy(dict(self._values))


def path_of(node: Mapping[str, Any]) -> str:
    return node._path if isinstance(node, Config) else ""


def unread_keys(config: Config) -> list[str]:
    return [key for key in config if key not in config._read]


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def leaves(value: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each scalar at or below `value`, after the keys and indices that lead to it."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*keys, key))
    else:
        yield keys, value


def _wrap(value: Any, path: str) -> Any:
    if isinstance(value, Mapping):
        return Config(value, path)
    if isinstance(value, list):
        return [_wrap(item, join(path, index)) for index, item in enumerate(value)]
    return value
