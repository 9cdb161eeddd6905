"""The one training loop, and the hooks that surround it."""

from tunekit.training.checkpoints import Checkpoint
from tunekit.training.evaluate import Evaluate
from tunekit.training.folder import RunFolder
from tunekit.training.hook import Hook
from tunekit.training.logs import Log
from tunekit.training.profiling import Measure, Profiler
from tunekit.training.progress import Progress
from tunekit.training.save import Save
from tunekit.training.trackers import TensorBoardLogger, WandBLogger
from tunekit.training.validate import Validate

__all__ = [
    "Checkpoint",
    "Evaluate",
    "Hook",
    "Log",
    "Measure",
    "Profiler",
    "Progress",
    "RunFolder",
    "Save",
    "TensorBoardLogger",
    "Validate",
    "WandBLogger",
]
