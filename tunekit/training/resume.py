"""Finds the checkpoint that a run goes on from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunekit.checkpoint.state import damage, intact_checkpoints, read_state, saved_checkpoints
from tunekit.disk import remove
from tunekit.errors import UserError
from tunekit.recorded import recorded_settings
from tunekit.training.folder import RunFolder
from tunekit.training.identity import Identity


def find_checkpoint(folder: RunFolder, identity: Callable[[], Identity], total_steps: int) -> Path | None:
    """The checkpoint to go on from, if there is one. Nothing is changed yet."""
    path = next(intact_checkpoints(folder.path), None) if folder.resume else None
    if path is None and folder.resume is True:
        advice = "Check output_dir, or set resume_from_checkpoint=auto to start afresh in that case."
        if folder.why_used(("adapter", "model")):
            advice = "Its result is saved, so `tunekit chat` and `tunekit export` can open it."
        raise UserError(f"There is nothing to resume: {folder.path} has no usable checkpoint. {advice}")
    if path is None and folder.resume and not folder.may_overwrite:  # it must be this run, which died before saving
        settings = recorded_settings(folder.path)
        is_foreign = settings is None and (folder.path / "config.yaml").exists()
        if reason := folder.why_used(None if is_foreign else ("adapter", "model")):
            raise UserError(reason)
        identity().refuse_changes(settings or {}, {}, folder.path)
    if path is None and (path := folder.load_path) and (fault := damage(path)):
        raise UserError(f"load_path {path} is not an intact checkpoint ({fault}). Name a folder in checkpoints/.")
    if path:
        state = read_state(path, "step", "settings", "fingerprints")
        identity().refuse_changes(state["settings"], state["fingerprints"], path.parent.parent)
        if state["step"] > total_steps:
            raise UserError(f"{path} is past this run's {total_steps} steps. Raise max_steps or epochs.")
    return path


def earlier_choices(path: Path) -> tuple[dict[str, Any], str | None]:
    """A checkpoint's record of its plan, and its dtype."""
    if not path.is_dir():
        raise UserError(
            f"This machine cannot see {path}. To resume, the run's folder must be on a disk that all share."
        )
    state = read_state(path, "plan", "settings")
    return state["plan"], state["settings"].get("dtype")


def clear_the_way(folder: RunFolder, checkpoint: Path | None, step: int) -> None:
    """Delete unfinished writes, and what is overwritten. Damaged checkpoints ahead would count as the newest."""
    run, overwrites = folder.path, folder.may_overwrite
    if overwrites and not (checkpoint and checkpoint.resolve().is_relative_to(run.resolve())):
        folder.erase()
    for path in (run / "checkpoints").glob(".step_*"):
        remove(path)
    for path in (path for saved_step, path in saved_checkpoints(run) if saved_step > step):
        if overwrites and checkpoint == folder.load_path:
            remove(path)
        else:
            remove(aside := path.with_name(f"damaged_{path.name}"))
            path.rename(aside)
