"""What `tunekit doctor` finds out about a device: which kernels work on it, and how fast it is."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.table import Table

from tunekit.errors import UserError
from tunekit.ops.backend import DTYPES, Backend, absence, choose_backend, device_name, dtype_name
from tunekit.ops.choice import fast_forms, interprets
from tunekit.ops.delta_rule import Heads
from tunekit.ops.device_cache import library_versions
from tunekit.ops.device_memory import available_memory
from tunekit.ops.rates import bandwidth, product_rate
from tunekit.ops.rope import HeadShape
from tunekit.ops.trials import Shapes
from tunekit.ops.verdicts import Verdict, check
from tunekit.terminal import console, gigabytes, printable

# Between them, the features that the families' kernels have
_SHAPES = Shapes(
    1024, 3072, HeadShape(8, 2, 128), 64, bias=True, qk_norm=True, recurrence=Heads(2, 4, 128, 128), quantised=True
)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """`tunekit doctor --json` prints these fields."""

    device: str
    name: str
    versions: dict[str, str]
    memory_bytes: int | None
    compute_dtype: str  # that `dtype: auto` gives
    flops_per_second: dict[str, float]
    bytes_per_second: float
    kernels: list[dict[str, Any]]

    @property
    def is_healthy(self) -> bool:
        return all(each["passed"] for each in self.kernels)


def diagnose(device: str) -> Diagnosis:
    """Everything is measured afresh. Later estimates use the rates, which are the best found so far."""
    backend = choose_backend(device, "auto", offload=True)
    if reason := absence(backend.device):
        raise UserError(reason.replace("device=", "--device "))
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device.index or 0)
    dtypes = {name: DTYPES[name] for name in ("fp32", dtype_name(backend.weights))}
    return Diagnosis(
        device=str(backend.device),
        name=device_name(backend.device),
        versions=library_versions(),
        memory_bytes=available_memory(backend.device),
        compute_dtype=dtype_name(backend.compute),
        flops_per_second={name: product_rate(backend.device, each, afresh=True) for name, each in dtypes.items()},
        bytes_per_second=bandwidth(backend.device, afresh=True),
        kernels=[each._asdict() | {"passed": each.passed} for each in _verdicts(backend)],
    )


def _verdicts(backend: Backend) -> list[Verdict]:
    """Of every form that a run may take here. The CPU's reference in fp32 would only be compared with itself."""
    on_cpu, verdicts = backend.device.type == "cpu", []
    if interpreted := on_cpu and interprets():
        backend = replace(backend, compute=torch.float32)  # the interpreter does not round bf16 as a GPU does
    for operation, forms in fast_forms(backend, _SHAPES, "triton" if interpreted else "auto").items():
        for form in forms + ["reference"] * (not on_cpu or backend.compute != torch.float32):
            verdicts.append(check(operation, backend.using(**{operation: form}), _SHAPES, afresh=True))
    return verdicts


def show(found: Diagnosis) -> None:
    rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in found.flops_per_second.items())
    lines = {
        "Device": f"{found.device}: {found.name}",
        "Libraries": ", ".join(f"{name} {version}" for name, version in found.versions.items()),
        "Memory": f"{gigabytes(found.memory_bytes or 0)} available, at {found.bytes_per_second / 1e9:,.0f} GB/s",
        "Products": f"{rates}; dtype=auto computes in {found.compute_dtype}",
    }
    for title, line in lines.items():
        console.print(f"{title:<12}{line}")
    if not found.kernels:
        console.print("\nRuns here use the fp32 reference itself, so there is no kernel to check.")
        return
    table = Table("operation", "form", "error", "allowed", "verdict", box=None, pad_edge=False)
    for each in found.kernels:
        error = "" if each["error"] is None else f"{each['error']:.1e}"
        verdict = "ok" if each["passed"] else printable(f"FAILED {each['failure'] or ''}")
        table.add_row(each["operation"], each["form"], error, f"{each['tolerance']:.1e}", verdict)
    console.print("\nAgainst the reference in fp32 on the CPU. A run takes each operation's first form that passes.")
    console.print(table, soft_wrap=False)
