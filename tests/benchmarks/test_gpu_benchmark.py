"""Rehearses `make gpu` on the CPU, so that a GPU's minutes are not spent on typos."""

import os
import subprocess
import sys
from pathlib import Path

from paths import ROOT

MARKER = "gpu"  # not spelt out below, or this file would be taken for one of the GPU tests
TESTS = f"""
import os, time, pytest
from pathlib import Path

pytestmark = pytest.mark.{MARKER}
HERE = Path(__file__).parent

def test_passes():
    (HERE / "ran").mkdir()  # which fails a second time

def test_outlasts_the_first_part():
    while not (HERE / "go").exists():
        time.sleep(0.1)

def test_fails():
    assert 1 + 1 == 3

def test_crashes():
    os._exit(7)

def test_follows_a_crash():
    pytest.skip()
"""


def make_gpu(options):
    options = f"--rehearse --rounds 1 --tests {Path('stand_ins').resolve()} {options}"
    command = ["make", "-C", ROOT, "gpu", f"PYTHON={sys.executable}", f"RESULTS={Path('my results').resolve()}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([*command, f"ARGS={options}"], capture_output=True, text=True, env=environment, timeout=600)


def test_the_gpu_command_resumes_and_its_trainers_agree(monkeypatch):
    Path("stand_ins").mkdir()
    Path("stand_ins/test_it.py").write_text(TESTS)

    first = make_gpu("--only tests --minutes 0.12")
    assert "time is up" in first.stdout, first.stdout + first.stderr
    Path("stand_ins/go").touch()
    second = make_gpu("--only 'doctor|tests|8B.LoRA'")
    table = Path("my results/table.md").read_text()
    assert table in second.stdout, second.stdout + second.stderr
    assert "Nothing is left to run" in table

    assert second.returncode
    assert "GPU tests: 2 passed, 2 failed, 1 skipped" in table
    assert "test_fails: assert (1 + 1) == 3" in table
    assert "(status 7)" in table
    assert table.count("FAILED") == 2
    assert "DISAGREE" not in table

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_report import report, rows_of
    from gpu_results import Results

    records = Results(Path("my results/results.jsonl")).read()
    assert [len(row.ratios("peft")) for row in rows_of(records)] == [1, 1, 1]
    records["Qwen3-8B LoRA packed peft round 1"]["grad_norm"] *= 1.05
    assert "DISAGREE Qwen3-8B LoRA packed: grad_norm" in report(records, [])
