"""What every export does: write into a hidden folder, verify that, and only then give it its name."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import torch

from tunekit.checkpoint.huggingface import merged_shapes
from tunekit.disk import user_path, writing
from tunekit.errors import UserError
from tunekit.export.probes import Probe, Reading, compare, make_probes
from tunekit.formats import stamp
from tunekit.generation.loading import Trained
from tunekit.models.spec import OWN_FAMILY
from tunekit.ops.device_memory import release_freed_memory
from tunekit.publishing import publishing
from tunekit.terminal import console, printable, warn
from tunekit.text import write_json

RECORD = "export.json"
DTYPE_ALIASES = {"f16": "fp16", "f32": "fp32"}  # as llama.cpp spells them
# Bytes a weight, and the largest gap that rounding explains. docs/export.md gives the measured gaps.
_PRECISIONS = {"fp32": (4, 0.005), "fp16": (2, 0.1), "bf16": (2, 0.3), "q8_0": (1.1, 0.5), "q4_k_m": (2.7, 2.5)}


class Format(ABC):
    """`output_dir` is by default a folder of the format's name in the run's folder."""

    name: ClassVar[str]
    dtypes: ClassVar[tuple[str, ...]]

    def __init__(self, output_dir: str | Path | None) -> None:
        self.output_dir = None if output_dir is None else user_path(output_dir)

    def export(self, trained: Trained, folder: Path, sign: Callable[[Path], None] | None = None) -> None:
        """A run passes `sign`, which marks the folder as its own. It may then replace its earlier export."""
        step = trained.checkpoint_step
        console.print(f"Exporting {f'step {step} as ' * bool(step)}{self.name} in {self._dtype(trained)} ...")
        release_freed_memory()
        with writing(folder), publishing(folder.resolve(), replaces="own files" if sign else "nothing") as partial:
            self._write(trained, partial)
            record: dict[str, object] = {**stamp("export"), "format": self.name, "dtype": self._dtype(trained)}
            write_json(partial / RECORD, record | {"checkpoint": step} | self._verify(trained, partial))
            if sign:
                sign(partial)
        console.print(printable(f"Saved {folder}\n{self._usage(trained, folder)}"))

    def check(self, trained: Trained) -> None:
        """Refuse what would fail later, while the model is still on the meta device."""
        if trained.model.spec.family == OWN_FAMILY:
            raise UserError(
                f"There is no {self.name} export of this model, because it is not a Llama or a Qwen. tunekit itself "
                "runs it from the run's model/ folder."
            )
        if missing := self._missing_runtime():
            warn(f"The {self.name} export will not be verified: {missing}")

    def size(self, trained: Trained) -> int:
        """The bytes of disk that it needs, roughly."""
        weights = sum(map(math.prod, merged_shapes(trained.model).values()))
        return int(weights * _PRECISIONS[self._dtype(trained)][0])

    def _verify(self, trained: Trained, folder: Path) -> dict[str, object]:
        if missing := self._missing_runtime():
            warn(f"Not verified: {missing}")
            return {"verified": False}
        probes = make_probes(trained)
        release_freed_memory()
        runtime, readings = self._read_back(trained, folder, probes)
        tolerance = _PRECISIONS[self._dtype(trained)][1]
        return {"verified": True, "runtime": runtime, **compare(probes, readings, runtime, tolerance)}

    @abstractmethod
    def _dtype(self, trained: Trained) -> str: ...

    @abstractmethod
    def _write(self, trained: Trained, folder: Path) -> None: ...

    @abstractmethod
    def _missing_runtime(self) -> str | None:
        """What is missing and how to install it, if anything is."""

    @abstractmethod
    def _read_back(self, trained: Trained, folder: Path, probes: Sequence[Probe]) -> tuple[str, list[Reading]]:
        """The runtime's name, and what it makes of each probe."""

    @abstractmethod
    def _usage(self, trained: Trained, folder: Path) -> str: ...


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UserError(f"The {extra} export needs {', '.join(missing)}. Run: pip install 'tunekit[{extra}]'")


def within_range(weight: torch.Tensor, key: str) -> torch.Tensor:
    if not weight.isfinite().all():
        raise UserError(f"{key} is not finite in {weight.dtype}. Export in a wider dtype, or from another checkpoint.")
    return weight
