"""How a batch's tokens meet, in each kind of layer."""

from typing import NamedTuple

from tunekit.batch import Batch
from tunekit.modules.attention import Attend, tree_attention
from tunekit.modules.backend import Backend
from tunekit.modules.recurrence import Recur, TreeRecurrence


class Mixing(NamedTuple):
    attend: Attend
    recur: Recur | None = None


def tree_mixing(batch: Batch, backend: Backend) -> Mixing:
    """`batch` is on the CPU, so nothing here waits for the device."""
    return Mixing(tree_attention(batch.subtree_end, backend), TreeRecurrence(batch, backend))
