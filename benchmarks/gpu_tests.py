"""Runs those of `pytest -m gpu` that have no result yet, and starts none after SECONDS.

gpu_tests.py RESULTS SECONDS FILE ...
"""

import sys
import time
from pathlib import Path

import pytest
from gpu_results import PAUSED, Record, Results


class Resume:
    def __init__(self, results: Results, seconds: float) -> None:
        self.results, self.until = results, time.monotonic() + seconds
        self.outcome: Record = {}

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.session = session

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.results.add(f"test {report.nodeid}", **failure(report))

    @pytest.hookimpl(trylast=True)  # after -m has chosen
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self.results.add("tests", names=[f"test {item.nodeid}" for item in items])
        known = self.results.read()
        items[:] = [item for item in items if f"test {item.nodeid}" not in known]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "error" not in self.outcome and not report.passed:
            self.outcome = failure(report) if report.failed else {"skipped": True}

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.results.add(f"test {nodeid}", **self.outcome)
        if time.monotonic() > self.until or ("error" in self.outcome and not cuda_works()):
            self.session.shouldstop = PAUSED
        self.outcome = {}


def failure(report: pytest.CollectReport | pytest.TestReport) -> Record:
    lines = report.longreprtext.splitlines()
    causes = [line[1:].strip() for line in lines if line.startswith("E ")]
    return {"error": (causes or lines[-1:] or ["failed"])[0], "traceback": report.longreprtext[-8000:]}


def cuda_works() -> bool:
    """After an illegal access, every later test in the process would fail too."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


if __name__ == "__main__":
    options = ["-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, *sys.argv[3:]], [Resume(Results(Path(sys.argv[1])), float(sys.argv[2]))]))
