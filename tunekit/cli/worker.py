"""One of several processes: joins the others, and ends with them.

A process that waits in a collective cannot tell that another has failed, and under NCCL it may wait for ever. So a
thread in each process swaps news with the others, on a connection of its own.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

from tunekit import world
from tunekit.errors import Suspended, UserError
from tunekit.terminal import console, error_console, on_rank, printable

_BEAT = 0.25  # seconds between two swaps
_GRACE = 2  # seconds for a process to meet the same fault, and to tidy up
_SILENCE = timedelta(minutes=5)  # after which a machine counts as lost
_PATIENCE = timedelta(hours=4)  # for the leader, which downloads, generates and saves alone
_LOST = "Error: Another process of this run has ended. resume_from_checkpoint=auto goes on from the last checkpoint."


class _Ending(NamedTuple):
    time: float
    status: int = 0
    fault: str = ""


@contextmanager
def among_others() -> Iterator[None]:
    """Does nothing, unless torchrun started this process as one of several."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    launcher = os.getppid()
    import torch.distributed as distributed

    from tunekit.parallel.replicas import backends

    distributed.init_process_group(backends(), timeout=_PATIENCE)
    console.quiet = error_console.quiet = not world.is_leader()
    (lifeline := _Lifeline(distributed, launcher)).start()
    try:
        yield
    except BaseException as error:
        lifeline.end(_ending_by(error))
        raise
    else:
        lifeline.end(_Ending(time.time()))
    finally:
        distributed.destroy_process_group()


def _ending_by(error: BaseException) -> _Ending:
    where = on_rank()
    if isinstance(error, Suspended):
        return _Ending(time.time())
    if isinstance(error, KeyboardInterrupt):
        return _Ending(time.time(), 130, "Aborted!")
    if isinstance(error, UserError):
        return _Ending(time.time(), 2, f"Error{where}: {printable(str(error))}")
    return _Ending(time.time(), 1, f"Error{where}:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _faults(news: list[_Ending | None]) -> list[_Ending]:
    return [each for each in news if each and each.fault]


class _Lifeline(threading.Thread):
    def __init__(self, distributed: Any, launcher: int) -> None:
        super().__init__(daemon=True)
        self._distributed, self._launcher = distributed, launcher
        self._others = distributed.new_group(backend="gloo", timeout=_SILENCE)
        self._ending: _Ending | None = None
        self._has_ended = threading.Event()

    def end(self, ending: _Ending) -> None:
        """Returns once every process has ended well. After any fault, the process exits instead."""
        self._ending = ending
        self._has_ended.set()
        self.join()

    def run(self) -> None:
        try:
            while not _faults(news := self._swap()):
                if all(news):
                    return
                time.sleep(_BEAT)
            self._has_ended.wait(_GRACE)
            faults = _faults(self._swap())
        except RuntimeError:
            self._exit(_Ending(0, 1, _LOST), together=False)
        else:
            # Where all meet the same fault, the leader's telling of it names no rank.
            first = min(faults)
            same = (each for each in faults if each.fault.partition(":")[2] == first.fault.partition(":")[2])
            self._exit(next(same), together=True)

    def _swap(self) -> list[_Ending | None]:
        if os.getppid() != self._launcher and not self._ending:
            self._ending = _Ending(time.time(), 1, f"Error: The launcher of rank {world.rank()} was killed.")
        news: list[_Ending | None] = [None] * world.size()
        self._distributed.all_gather_object(news, self._ending, self._others)
        return news

    def _exit(self, ending: _Ending, *, together: bool) -> None:
        with suppress(OSError, RuntimeError):
            if world.local_rank() == 0:  # once on each machine
                sys.stdout.flush()
                print(ending.fault, file=sys.stderr, flush=True)
            if together:  # torchrun ends the others as soon as one exits
                self._swap()
        os._exit(ending.status)
