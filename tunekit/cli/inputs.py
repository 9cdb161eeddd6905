"""What `tunekit check` can still say of a run whose token files or evaluation sets are on another machine."""

import json
from dataclasses import fields

import click

from tunekit.config import Config, instantiate
from tunekit.config.node import COMPONENT
from tunekit.data.datasets.token_chunks import missing_files
from tunekit.errors import UserError
from tunekit.evaluation.evaluator import Suite
from tunekit.launch import Loaded
from tunekit.preflight.report import Report
from tunekit.terminal import printable


def missing_data(loaded: Loaded) -> list[str]:
    """That without which the run cannot even be described."""
    dataset, absent = loaded.cfg.to_dict().get("dataset"), []
    if isinstance(dataset, dict) and dataset[COMPONENT] == "tunekit.data.token_files":
        absent = [path for path in missing_files(dataset["paths"]) if path not in " ".join(loaded.missing)]
    return loaded.missing + [f"There is no token file {path}." for path in absent]


def missing_evaluation(cfg: Config) -> list[str]:
    return Suite(instantiate(cfg.get("evaluators", []))).missing()


def show_without_data(cfg: Config, missing: list[str], *, as_json: bool) -> None:
    """The report's fields are null where they need the data."""
    try:
        instantiate(cfg.tokenizer)
    except UserError as error:
        missing = [*missing, f"The tokenizer: {error}"]
    parameters = list(instantiate(cfg.model).parameters())
    size, trained = sum(each.numel() for each in parameters), sum(p.numel() for p in parameters if p.requires_grad)
    if as_json:
        known = {"parameters": size, "trainable_parameters": trained, "steps": cfg.max_steps}
        known |= {"global_batch_size": cfg.global_batch_size, "missing": missing, "warnings": [_warning(missing)]}
        click.echo(json.dumps(dict.fromkeys(each.name for each in fields(Report)) | known))
    else:
        click.echo(f"Parameters  {size:,}, of which {trained:,} are trained")
        show_missing(missing)


def show_missing(missing: list[str]) -> None:
    if missing:
        click.echo("\n  ".join(map(printable, [_warning(missing), *missing])))


def _warning(missing: list[str]) -> str:
    return (
        f"The run cannot start here, since {len(missing)} of its inputs {'is' if len(missing) == 1 else 'are'} missing."
    )
