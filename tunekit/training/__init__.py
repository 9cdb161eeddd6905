"""The one training loop, and the hooks that surround it."""

from tunekit.training.folder import RunFolder
from tunekit.training.hook import Hook
from tunekit.training.logs import Log, TensorBoardLogger, WandBLogger
from tunekit.training.profiling import PeakMemory, Profiler
from tunekit.training.progress import Progress
from tunekit.training.save import Save
from tunekit.training.trainer import Trainer
from tunekit.training.validate import Validate

__all__ = [
    "Hook",
    "Log",
    "PeakMemory",
    "Profiler",
    "Progress",
    "RunFolder",
    "Save",
    "TensorBoardLogger",
    "Trainer",
    "Validate",
    "WandBLogger",
]
