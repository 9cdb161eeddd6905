"""How a batch's tokens meet, in each kind of layer."""

from typing import NamedTuple

from tunekit.batch import Batch
from tunekit.ops.attention import Attend, tree_attention
from tunekit.ops.backend import Backend
from tunekit.ops.recurrence import Recur, TreeRecurrence


class Mixing(NamedTuple):
    attend: Attend
    recur: Recur | None = None


def tree_mixing(batch: Batch, backend: Backend) -> Mixing:
    """It reads the batch's tensors on the CPU, so nothing here waits for the device."""
    batch = batch.on_cpu or batch
    return Mixing(tree_attention(batch, backend), TreeRecurrence(batch, backend))
