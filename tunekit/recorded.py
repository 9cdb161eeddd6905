"""A run's config.yaml: the resolved settings, written so that they load as a config again."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tunekit.errors import UserError
from tunekit.publishing import replace_text
from tunekit.text import read_text


def recorded_settings(run: Path) -> dict[str, Any] | None:
    """None unless the folder is a run's."""
    path = run / "config.yaml"
    if not path.is_file() or not ((run / "metrics.jsonl").is_file() or any(run.glob("checkpoints/step_*/state.json"))):
        return None
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.create(read_text(path)), resolve=True)
        return dict(settings)
    except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError) as error:
        raise UserError(f"{path} is no longer the config that the run wrote. Undo the changes to it.") from error


def record_settings(run: Path, settings: Mapping[str, Any]) -> None:
    (run / "metrics.jsonl").touch()
    replace_text(run / "config.yaml", OmegaConf.to_yaml(escaped(settings)))


def escaped(value: Any) -> Any:
    """Text that holds `${` must read back as text."""
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
