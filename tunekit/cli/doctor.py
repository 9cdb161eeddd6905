"""The command that examines this machine."""

import json
import sys
from dataclasses import asdict

import click


@click.command()
@click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N, mps or auto.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as one JSON object.")
def doctor(device: str, as_json: bool) -> None:
    """Check each kernel on this machine, and measure its speed. The exit status is 1 if a check fails."""
    from tunekit.preflight.doctor import diagnose, show

    found = diagnose(device)
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        show(found)
    sys.exit(0 if found.is_healthy else 1)
