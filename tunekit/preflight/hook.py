"""The pre-flight check as part of a run."""

from dataclasses import asdict

from tunekit.preflight.display import show_summary, show_warnings
from tunekit.preflight.report import examine
from tunekit.training import Hook
from tunekit.training.trainer import Trainer


class Preflight(Hook):
    """Prints the short form of `tunekit check`, and keeps it for the run's report."""

    leader_only = True

    def check(self, trainer: Trainer) -> None:
        report = examine(trainer, trainer.plan, download=True)
        show_summary(report)
        show_warnings(report)
        trainer.findings["data"] = {key: value for key, value in asdict(report).items() if key != "rows_by_reason"}
