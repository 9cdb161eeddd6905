"""Puts adapters into a model, finds them, and switches them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from torch import nn

from tunekit.adapters.dora import DoRALinear
from tunekit.adapters.lora import AdapterSpec, LoRALinear
from tunekit.modules.linear import Linear


def add_adapters(model: nn.Module, targets: Collection[str], spec: AdapterSpec) -> None:
    """Freeze the model, and adapt each linear layer whose own name is in `targets`."""
    model.requires_grad_(False)
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear) and path.rpartition(".")[2] in targets:
            model.set_submodule(path, (DoRALinear if spec.dora else LoRALinear)(module, spec))


def adapters(model: nn.Module) -> dict[str, LoRALinear]:
    return {path: module for path, module in model.named_modules() if isinstance(module, LoRALinear)}


def adapter_spec(model: nn.Module) -> AdapterSpec | None:
    return next((layer.spec for layer in adapters(model).values()), None)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Within this, the model computes as its base."""
    layers = adapters(model).values()
    try:
        for layer in layers:
            layer.enabled = False
        yield
    finally:
        for layer in layers:
            layer.enabled = True


@contextmanager
def adapters_fixed(parts: Iterable[nn.Module]) -> Iterator[None]:
    """A promise that no adapter changes within this, so that DoRA takes its norms once and not in every pass.

    They are taken as each of the model's `parts` is first called, since a sharded one is whole only then.
    """
    layers = {part: [each for each in part.modules() if isinstance(each, DoRALinear)] for part in parts}

    def take_norms(part: nn.Module, _: object) -> None:
        for layer in layers[part]:
            if layer.known_norms is None:
                layer.known_norms = layer.row_norms()

    hooks = [part.register_forward_pre_hook(take_norms) for part in layers if layers[part]]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
        for layer in chain(*layers.values()):
            layer.known_norms = None
