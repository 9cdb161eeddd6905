"""Runs whole training steps on fake CUDA tensors, which have a device and a shape but no values.

    python tests/support/fake_cuda.py LIBRARY JOBS

LIBRARY is fake_cuda.cpp, built. JOBS is JSON: each is a card, a recipe, a config and overrides. For each job it prints
what the host waited for in its second step. An operation on tensors of two devices raises.
"""

import ctypes
import sys

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)  # before torch asks which devices it has

import json  # noqa: E402
from dataclasses import replace  # noqa: E402
from types import SimpleNamespace  # noqa: E402

import torch  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily  # noqa: E402
from torch.overrides import TorchFunctionMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from tunekit import launch  # noqa: E402
from tunekit.cards import CARDS  # noqa: E402
from tunekit.ops.launch import watching  # noqa: E402
from tunekit.parallel.runner import Runner  # noqa: E402

aten, waits, launched = torch.ops.aten, [], set()


class Devices(TorchDispatchMode):
    """CPU tensors keep their values, since batches are laid out with them."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if function is torch.ops.prim.device.default:
            return function(*args)
        devices = {each.device.type for each in tensors if each.ndim or each.is_cuda}
        target = torch.device(kwargs.get("device") or "cpu").type
        if not any(isinstance(each, FakeTensor) for each in tensors) and target != "cuda":
            with unset_fake_temporarily():
                return function(*args, **kwargs)
        if function is aten.copy_.default and args[0].device != args[1].device:
            waits.extend([] if args[2:] == (True,) else ["a blocking copy"])
            return args[0]
        if function is aten._to_copy.default and "device" in kwargs and target != args[0].device.type:
            waits.extend([] if kwargs.get("non_blocking") else ["a blocking copy"])
        assert len(devices) <= 1, f"{function} mixes devices"
        launched.add(function.overloadpacket.__name__)
        return function(*args, **kwargs)


class Unpinned(TorchFunctionMode):
    """Pinning would need a real driver."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


def read_back(tensor):
    """Any other way to read a value raises, as a fake tensor has none."""
    waits.append("tolist")
    return [1.0] * len(tensor)


def on_launch(call):
    if not call.tensors[0].is_meta:
        assert all(each.is_cuda for each in call.tensors), call.name
        launched.add(call.name)


def recurrence(q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu, **_):
    """Has the shapes of flash-linear-attention's results."""
    assert (cu_seqlens.is_cuda, cu_seqlens_cpu.is_cpu) == (True, True)
    return v * sum(each.sum() for each in (q, k, g, beta)).to(v.dtype), initial_state * 1


def two_steps(card, recipe, config, *overrides):
    trainer = launch.build(recipe, config, overrides)
    trainer.engine = replace(trainer.engine, assumed_card=CARDS[card])
    plan, source = trainer.resolve(), trainer.source
    with FakeTensorMode(allow_non_fake_inputs=True), Devices(), Unpinned(), watching(on_launch):
        runner = Runner(trainer.model, plan, trainer.checkpointer, reference=trainer.engine.reference)
        for number in (1, 2):
            waits.clear()
            launched.clear()
            outputs = runner.forward_backward(source.step(number, runner), trainer.objective)
            source.prefetch(2, runner)
            runner.reduce(outputs)
        assert all(each.grad.is_cuda for each in runner.model.parameters() if each.requires_grad)
    return {"waits": waits, "launched": sorted(launched)}


if __name__ == "__main__":
    torch.autograd.set_multithreading_enabled(False)
    FakeTensor.tolist = read_back
    torch.cuda.set_device = lambda device: None
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = lambda *_: torch.get_rng_state(), lambda *_: None
    for name in ("Stream", "stream", "current_stream"):
        setattr(torch.cuda, name, getattr(torch.cpu, name))
    sys.modules["fla.ops.gated_delta_rule"] = SimpleNamespace(chunk_gated_delta_rule=recurrence)
    for job in json.loads(sys.argv[2]):
        print(json.dumps(two_steps(*job)))
