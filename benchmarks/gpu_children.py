"""Runs gpu.py's processes: on this checkout whether or not it is installed, and never past the part's end."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from gpu_results import Results
from runner import ENVIRONMENT, HERE

ROOT = HERE.resolve().parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HUNG_SECONDS = 210  # of silence. Under half a part, or a test that never ends could take up every part


class TimeIsUp(Exception):
    pass


class Ended(NamedTuple):
    error: str | None
    output: str


def stage_package(site: Path) -> str:
    """Lay the checkout out as pip would, which needs no network, and return a digest of its code."""
    ignore = shutil.ignore_patterns("__pycache__")
    for source, target in (("tunekit", "tunekit"), ("configs", "tunekit/configs"), ("recipes", "tunekit/recipes")):
        shutil.copytree(ROOT / source, site / target, ignore=ignore)
    (metadata := site / f"tunekit-{PROJECT['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tunekit\nVersion: {PROJECT['version']}\n")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(site.rglob("*.py")))).hexdigest()[:8]


class Children:
    def __init__(self, scratch: Path, results: Results, deadline: float) -> None:
        self.scratch, self.results, self.deadline = scratch, results, deadline
        self.log = results.path.with_name("log.txt")
        self.code = stage_package(scratch / "site")
        inherited = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
        self._own = {"PYTHONPATH": os.pathsep.join([str(scratch / "site"), *inherited]), "PYTHONUNBUFFERED": "1"}

    def python(self, *arguments: object, all_gpus: bool = False) -> Ended:
        """Raises TimeIsUp at the deadline, having stopped the process."""
        if time.monotonic() > self.deadline:
            raise TimeIsUp
        command = [sys.executable, *map(str, arguments)]
        environment = (dict(os.environ) if all_gpus else ENVIRONMENT) | self._own
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n$ {' '.join(command)}\n".encode())
            start = log.tell()
            # Not in the checkout, whose tunekit/ has no configs and would be imported first.
            child = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=self.scratch)
        try:
            status = self._wait(child)
        finally:
            _stop(child)
        output = self.log.read_bytes()[start:].decode(errors="replace").strip()
        if status is None:
            return Ended(f"silent for {HUNG_SECONDS} s", output)
        # A traceback's last paragraph starts with the exception.
        lines = output.rpartition("Traceback (most recent call last):\n")[2].splitlines()
        unindented = [line for line in lines if line[:1].strip()] or ["no output"]
        cause = unindented[0 if "Traceback (most" in output else -1]
        return Ended(f"{cause} (status {status})" if status else None, output)

    def _wait(self, child: subprocess.Popen[bytes]) -> int | None:
        size, grown = 0, time.monotonic()
        while time.monotonic() - grown < HUNG_SECONDS:
            with suppress(subprocess.TimeoutExpired):
                return child.wait(0.2)
            if time.monotonic() > self.deadline:
                raise TimeIsUp
            if size != (size := self.results.path.stat().st_size + self.log.stat().st_size):
                grown = time.monotonic()
        return None


def _stop(child: subprocess.Popen[bytes]) -> None:
    """With whatever it started, which would keep its GPU memory."""
    if child.poll() is None:
        for each in [*psutil.Process(child.pid).children(recursive=True), child]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        child.wait()
