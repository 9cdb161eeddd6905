"""Chooses the form in which each operation runs: the fastest that passes its check on this device."""

import os
from collections import defaultdict
from dataclasses import replace

import torch
from torch.torch_version import TorchVersion

from tunekit.errors import UserError
from tunekit.ops.backend import Backend, Kernels
from tunekit.ops.device_cache import library_versions
from tunekit.ops.trials import Shapes
from tunekit.ops.verdicts import Verdict, check
from tunekit.plan import KernelChoice
from tunekit.terminal import warn


def choose_kernels(backend: Backend, shapes: Shapes, wanted: KernelChoice) -> Backend:
    """What fails is passed over with a warning, unless it was asked for by name."""
    chosen, verdicts = _try_kernels(backend, shapes, wanted)
    faults = defaultdict(list)
    for verdict in (each for each in verdicts if not each.passed):
        if verdict.form == wanted == "triton":
            raise UserError(
                f"plan.kernels=triton, but on {backend.device} the kernel for {verdict.operation} {verdict.fault}. "
                "Set plan.kernels=auto to run what works."
            )
        faults[verdict.form, verdict.fault].append(verdict.operation)
    for (form, fault), operations in faults.items():
        instead = "products in fp32" if form == "reference" else "a slower form"
        warn(
            f"On {backend.device}, the {form} form of {', '.join(operations)} {fault}. "
            f"Going on with {instead}; `tunekit doctor` shows every check."
        )
    return chosen


def _try_kernels(backend: Backend, shapes: Shapes, wanted: KernelChoice) -> tuple[Backend, list[Verdict]]:
    """The backend with its kernels, and the checks behind that. On a device that is not here, all are taken to work."""
    backend, verdicts = replace(backend, kernels=Kernels()), []

    def works(operation: str, tried: Backend) -> bool:
        if not backend.is_here:
            return True
        verdicts.append(check(operation, tried, shapes))
        return verdicts[-1].passed

    if backend.is_here and backend.device.type == "cuda":
        torch.cuda.set_device(backend.device.index or 0)  # Triton launches on the current one
    if backend.device.type != "cpu" and backend.compute != torch.float32 and not works("product", backend):
        backend = replace(backend, compute=torch.float32)
    for operation, forms in fast_forms(backend, shapes, wanted).items():
        tried = (backend.using(**{operation: form}) for form in forms)
        backend = next((each for each in tried if works(operation, each)), backend)
    return backend, verdicts


def fast_forms(backend: Backend, shapes: Shapes, wanted: KernelChoice) -> dict[str, list[str]]:
    """For each operation that the model has, the forms to try, from the fastest."""
    on_gpu = backend.device.type == "cuda" and wanted != "reference"
    if wanted == "triton" and not on_gpu and not (backend.device.type == "cpu" and interprets()):
        raise UserError(
            f"plan.kernels=triton needs a CUDA device, and this run is on {backend.device}. Set plan.kernels=auto. "
            "To test the kernels on a CPU, slowly, set TRITON_INTERPRET=1 in the environment."
        )
    narrow, ampere = on_gpu and backend.compute != torch.float32, on_gpu and backend.capability >= (8, 0)
    triton = ["triton"] * (on_gpu or wanted == "triton")
    row_wise = triton + ["compiled"] * backend.compile
    forms = {"product": ["wide"] * narrow, "norm": row_wise, "swiglu": row_wise, "head": row_wise}
    if shapes.frequencies:
        forms["rope"] = row_wise
    if shapes.quantised:
        forms["nf4"] = triton
    if not shapes.attention_dropout:  # whose draws no check could compare
        bf16_cpu = (backend.device.type, backend.compute) == ("cpu", torch.bfloat16) and wanted != "reference"
        shifted = bf16_cpu and not shapes.dora  # with its rounding, DoRA's gradients can be less exact than PEFT's
        unbiased = ["flash"] * (ampere and narrow) + ["efficient"] * on_gpu + ["shifted"] * shifted
        forms["attention"] = unbiased if shapes.frequencies else ["flex"] * ampere
    if shapes.recurrence:
        forms |= {
            "convolution": triton,
            "gated_norm": row_wise,
            "recurrence": _fla_forms(backend) * (ampere and narrow),
        }
    if backend.offload:
        forms["offload"] = ["overlapped"] * on_gpu
    return forms


def _fla_forms(backend: Backend) -> list[str]:
    """The library knows its first kernel to be wrong on Hopper with an older Triton, and refuses to run it."""
    refused = backend.capability == (9, 0) and TorchVersion(library_versions().get("triton", "0")) < "3.7.1"
    return ["fla_kda"] if refused and backend.is_here else ["fla", "fla_kda"]


def interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
