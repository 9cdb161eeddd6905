"""metrics.jsonl, and the trackers that `metric_logger` can name."""

import importlib.util
import json
import math
import netrc
import os
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from tunekit.errors import UserError
from tunekit.terminal import note, warn
from tunekit.training.hook import Hook, Metrics, as_hooks, call
from tunekit.training.trainer import Trainer


class Log(Hook):
    """Writes every step to metrics.jsonl, and passes every `every_n_steps`-th on to `loggers`, which are hooks."""

    def __init__(self, loggers: Any = None, *, every_n_steps: int = 1) -> None:
        self._loggers = as_hooks(loggers if isinstance(loggers, list) else [loggers])
        self._interval = every_n_steps

    def check(self, trainer: Trainer) -> None:
        call(self._loggers, "check", trainer)

    def on_start(self, trainer: Trainer) -> None:
        self._tell("on_start", trainer)
        if len(trainer.metrics) > 1:  # something was measured before the first step
            self.on_step(trainer, trainer.metrics)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        line = json.dumps({name: _plain(value) for name, value in metrics.items()})
        with (trainer.folder.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        if is_due(trainer, self._interval):
            self._tell("on_step", trainer, metrics)

    def on_end(self, trainer: Trainer) -> None:
        self._tell("on_end", trainer)

    def close(self) -> None:
        self._tell("close")

    def _tell(self, event: str, *args: Any) -> None:
        for logger in list(self._loggers):
            try:
                call([logger], event, *args)
            except Exception as error:  # a tracker's outage must not cost the run
                warn(f"{type(logger).__name__} failed ({error}). Training goes on, and metrics.jsonl has every step.")
                if event == "on_start":
                    self._loggers.remove(logger)


def is_due(trainer: Trainer, interval: int) -> bool:
    return trainer.step % interval == 0 or trainer.step == trainer.total_steps or "val_loss" in trainer.metrics


class WandBLogger(Hook):
    """Logs to Weights & Biases; offline where nobody is logged in. The arguments are those of `wandb.init`."""

    def __init__(
        self,
        project: str = "tunekit",
        *,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        job_type: str | None = None,
        tags: list[str] | None = None,
        notes: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        log_dir: str | Path | None = None,
    ) -> None:
        self._labels: dict[str, Any] = {"project": project, "entity": entity, "group": group, "name": name}
        self._labels |= {"job_type": job_type, "tags": tags, "notes": notes}
        self._mode, self._log_dir = mode, log_dir
        self._run: Any = None

    def on_start(self, trainer: Trainer) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # the config asked for metrics, not crash reports
        import wandb

        folder = Path(self._log_dir or trainer.folder.path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        settings = wandb.setup().settings
        mode: Any = self._mode or settings.mode
        if mode == "online" and not _is_logged_in(settings):
            mode = "offline"
            note(f"W&B has no login, so it logs offline, to {folder / 'wandb'}. `wandb sync` uploads that later.")
        self._run = wandb.init(**self._labels, mode=mode, dir=folder, config=trainer.folder.settings)

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        self._run.log(dict(metrics), step=trainer.step, commit=True)

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()


class TensorBoardLogger(Hook):
    """Writes event files to `log_dir`, by default `tensorboard/` in the run's folder."""

    def __init__(self, log_dir: str | Path | None = None) -> None:
        self._log_dir = log_dir
        self._writer: Any = None

    def check(self, trainer: Trainer) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise UserError("metric_logger needs TensorBoard. Install it with `pip install tensorboard`.")

    def on_start(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(Path(self._log_dir or trainer.folder.path / "tensorboard").expanduser()))

    def on_step(self, trainer: Trainer, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if name != "step" and isinstance(value := _plain(value), int | float):
                self._writer.add_scalar(name, value, trainer.step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _plain(value: Any) -> Any:
    """JSON has no tensors, and no NaN or infinity: those are written as null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_logged_in(settings: Any) -> bool:
    """Looks where `wandb login` stores its key. Asking wandb itself would prompt, or call the server."""
    if settings.api_key or settings.identity_token_file:
        return True
    for path in filter(None, [os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc"]):
        try:
            return urlsplit(settings.base_url).netloc in netrc.netrc(path).hosts
        except (OSError, netrc.NetrcParseError):
            continue
    return False
