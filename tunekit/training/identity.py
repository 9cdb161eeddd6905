"""What makes a run this run. Resuming with any of it changed would silently give another."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunekit import world
from tunekit.adapters.swap import adapter_spec
from tunekit.checkpoint import HFCheckpointer, peft
from tunekit.checkpoint.state import checksums
from tunekit.config.settings import Role, Settings, keys_with
from tunekit.data import Loader
from tunekit.data.examples.index import Examples
from tunekit.data.tokens.tokenizer import ChatTokenizer
from tunekit.errors import UserError
from tunekit.parallel import Engine
from tunekit.training.folder import RunFolder

# These cannot change the result, or name weights, which are compared by content so that they may move.
_INCIDENTAL = (
    *("optimizer.fused", "optimizer.foreach", "lr_scheduler.num_training_steps"),
    *("model.source", "teacher_model.source", "teacher_checkpointer", "ref_checkpointer"),
)
_UNSET = "unset"


@dataclass(frozen=True)
class Identity:
    settings: Mapping[str, Any]
    fingerprints: Mapping[str, Any]  # of what the settings only point to
    fixed_keys: Collection[str]  # the keys that decide the result
    has_adapter: bool

    def refuse_changes(self, settings: Mapping[str, Any], fingerprints: Mapping[str, Any], run: Path) -> None:
        """`settings` and `fingerprints` are those of the run in the folder `run`."""
        changed = [name for name, value in fingerprints.items() if self.fingerprints.get(name, value) != value]
        keys = [*self.fixed_keys, *(keys_with(Role.DATA) if "the training data" in changed else ())]
        # A key that one side lacks is from another release, whose behaviour is that key's default.
        shared = [key for key in keys if key in settings and key in self.settings]
        lines = [line for key in shared for line in _differences(key, settings[key], self.settings[key])]
        if lines := [f"{name} changed" for name in changed] + lines:
            raise UserError(
                f"The run in {run} cannot be resumed, because this would be another run:\n  "
                + "\n  ".join(lines)
                + "\nUndo that, or start a new run in another output_dir. To start that from one of these "
                f"checkpoints, name it as {'checkpointer.adapter_checkpoint' if self.has_adapter else 'base_model'}."
            )

    def refuse_disagreement(self, total_steps: int, validation: Examples, first_adapter: Path | None) -> None:
        """Compare the ranks, since each machine reads its own copy of the config, the data and the model."""
        if world.size() == 1:
            return
        facts = {
            **self.fingerprints,
            "the number of steps": total_steps,
            "the validation data": validation.fingerprint(),
            "the first adapter": first_adapter and checksums([first_adapter / peft.WEIGHTS]),
            **{key: self.settings.get(key) for key in (*self.fixed_keys, *keys_with(Role.LOCKSTEP))},
        }
        first, *others = world.gathered(facts)
        for rank, other in enumerate(others, 1):
            if changed := [name for name in first if any(_differences(name, first[name], other.get(name)))]:
                raise UserError(
                    f"Ranks 0 and {rank} differ in {', '.join(changed)}. "
                    "Give every machine the same files and settings."
                )


def identity_of(
    folder: RunFolder, engine: Engine, checkpointer: HFCheckpointer, tokenizer: ChatTokenizer, data: Loader, seed: int
) -> Identity:
    """The weights have fingerprints only once they are loaded."""
    spec = adapter_spec(engine.model)
    known = {
        "the training data": data.dataset.fingerprint(),
        "the chat template": tokenizer.template_fingerprint(),
        "the base weights": checkpointer.fingerprint,
        "the frozen model's weights": engine.reference and engine.reference.checkpointer.fingerprint,
        # A run from Python may have no settings.
        "the examples in a step": data.global_batch_size,
        "the seed or the order of the rows": [seed, data.seed, data.shuffle, data.steps_per_epoch],
        "the adapter's rank and alpha": [spec.rank, spec.alpha] if spec else [],
        "the kind of adapter": [spec.dora, spec.rank_stabilised, engine.model.quantised] if spec else [],
    }
    recipes_own = [key for key in folder.settings if key not in Settings.model_fields and key not in folder.variables]
    fingerprints = {name: value for name, value in known.items() if value is not None}
    return Identity(folder.settings, fingerprints, [*keys_with(Role.FIXED), *recipes_own], spec is not None)


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if path in _INCIDENTAL:
        return
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key, _UNSET), new.get(key, _UNSET))
    elif old != new:
        yield f"{path} was {str(old)[:80]}, and is now {str(new)[:80]}"
