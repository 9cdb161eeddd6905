"""The arguments that say where rows are, which every dataset component takes."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from tunekit.data.sources import Source, open_source
from tunekit.data.sources.filtered import Filter, Filtered
from tunekit.data.sources.finding import DataFiles
from tunekit.data.sources.text_files import SampleBy

Component = TypeVar("Component", bound=Callable[..., Any])


class Location(TypedDict, total=False):
    """`filter_fn` and the arguments of `open_source`. docs/data-files.md describes them."""

    source: str | None
    data_files: DataFiles | Path | None
    split: str
    name: str | None
    data_dir: str | None
    revision: str | None
    field: str | None
    delimiter: str | None
    sample_by: SampleBy
    filter_fn: Filter | None


def opener(location: Location) -> Callable[[], Source]:
    arguments: dict[str, Any] = dict(location)
    keeps = arguments.pop("filter_fn", None)
    inspect.signature(open_source).bind(**arguments)  # a misspelt argument fails now, and not on first use
    return lambda: Filtered(open_source(**arguments), keeps) if keeps else open_source(**arguments)


def takes_location(component: Component) -> Component:
    """Spell out `**location` in the signature, against which a config's keys are checked."""
    signature = inspect.signature(component)
    tokenizer, *own, _ = signature.parameters.values()
    shared = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(open_source).parameters.values()]
    shared.append(inspect.Parameter("filter_fn", inspect.Parameter.KEYWORD_ONLY, default=None))
    component.__signature__ = signature.replace(parameters=[tokenizer, *shared, *own])  # type: ignore[attr-defined]
    component.__annotations__ |= Location.__annotations__
    return component
