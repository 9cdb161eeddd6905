"""The wheel holds everything, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import job, steps
from paths import ROOT

FOLDERS = {"tunekit": "tunekit", "configs": "tunekit/configs", "recipes": "tunekit/recipes"}


def shipped():
    """Every source file, by its path in an installation."""
    return {
        Path(place, path.relative_to(ROOT / folder))
        for folder, place in FOLDERS.items()
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def python(*args, **options):
    result = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools leaves files beside the source."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=copy)
    return next(copy.glob("dist/*.whl"))


def test_the_package_list_equals_the_tree():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({".".join(path.parent.parts) for path in shipped()})


def test_the_wheel_holds_every_file_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {Path(name) for name in archive.namelist() if ".dist-info/" not in name}
    assert held == shipped()
    assert {"lora_single_device.py", "defaults.yaml", "requests.jsonl"} <= {path.name for path in held}
    assert {path.parts[0] for path in held} == {"tunekit"}


def test_the_installed_wheel_trains(wheel, model_of, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--disable-pip-version-check", "--target", site, wheel)
    environment = os.environ | {"PYTHONPATH": str(site)}
    python(site / "bin/tunekit", "run", *job(model_of("qwen2")), env=environment)
    assert len(steps()) == 2
    assert str(site / "tunekit/configs/samples") in Path("out/config.yaml").read_text("utf-8")
