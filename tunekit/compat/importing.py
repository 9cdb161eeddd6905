"""`tunekit import`: recognises another system's file, and gives the text of the native config."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from tunekit.compat import olive, torchtune
from tunekit.compat.reading import Ledger, Section
from tunekit.config.files import read_yaml
from tunekit.config.settings import CONFIG_VERSION
from tunekit.errors import UserError
from tunekit.terminal import printable
from tunekit.text import read_json


@dataclass(frozen=True)
class Imported:
    origin: str
    recipe: str
    config: dict[str, Any]
    notes: list[str]

    def text(self) -> str:
        heading = f"Imported from {self.origin}, for the recipe {self.recipe}."
        # Split first, so that no kind of line break can end a comment.
        lines = [line for text in (heading, *self.notes) for line in textwrap.wrap(" ".join(text.split()), 118)]
        comments = "".join(f"# {printable(line)}\n" for line in lines)
        return f"{comments}\n{OmegaConf.to_yaml({'config_version': CONFIG_VERSION, **self.config})}"


def import_file(path: Path) -> Imported:
    values = read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else read_json(path)
    if torchtune.is_torchtune(values):
        raise UserError(f"{path} is a torchtune config, which `tunekit run` takes as it is.")
    if not olive.is_olive(values):
        raise UserError(f"{path} is not an Olive recipe: it has no input_model.")
    ledger = Ledger()
    try:
        config = olive.translate(Section(values, "", ledger))
        return Imported(f"the Olive recipe {path.name}", "lora_single_device", config, ledger.close())
    except UserError as error:
        raise UserError(f"Cannot import {path}. {error}") from error
