"""Starts this machine's processes through torchrun."""

import logging
import os
import signal
import sys

import click

from tunekit.errors import UserError

_TIME_TO_SAVE = 600  # seconds after a signal; torchrun's own 30 may not be enough for a step and a checkpoint
_FLAGS = "tunekit.torchrun"


class TakesTorchrunFlags(click.Command):
    """Flags that stand before the recipe, and that the command does not know, are torchrun's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {name for parameter in self.get_params(ctx) for name in parameter.opts}
        if args and args[0].startswith("--") and args[0].partition("=")[0] not in {*own, "--"}:
            from torch.distributed.run import get_args_parser

            parser = get_args_parser()
            parser.prog, parser.usage = ctx.command_path, "%(prog)s [torchrun flags] RECIPE --config CONFIG [KEY=VALUE]"
            recipe_at = len(args) - len(parser.parse_args(args).training_script_args) - 1
            ctx.meta[_FLAGS], args = args[:recipe_at], args[recipe_at:]
        if late := next((each for each in args if each.startswith(("--nproc", "--nnodes"))), None):
            raise UserError(
                f"Put {late} and torchrun's other flags before the recipe, straight after `tunekit {self.name}`."
            )
        return super().parse_args(ctx, args)


def given_flags() -> list[str]:
    return list(click.get_current_context().meta.get(_FLAGS, []))


def start(flags: list[str], arguments: list[str]) -> None:
    """Run `tunekit` with `arguments` in each process, and end as they do."""
    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_TIME_TO_SAVE))
    os.environ["PYTHONSAFEPATH"] = "1"  # or a folder named tunekit, as in a clone, would hide the installed package
    forwarded = [name for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1") if hasattr(signal, name)]
    options = torchrun.parse_args(
        [f"--signals-to-handle={','.join(forwarded)}", *flags, "--module", "tunekit", *arguments]
    )
    try:
        processes = torchrun.determine_local_world_size(options.nproc_per_node)
    except ValueError as error:
        raise UserError(f"--nproc-per-node: {str(error).rstrip('.')}. Give a number of processes.") from error
    if processes < 1:
        raise UserError(f"--nproc-per-node must be at least 1, not {processes}.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    logging.disable(logging.ERROR)  # the processes tell the cause themselves, and torchrun's reports would bury it
    try:
        torchrun.run(options)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as failure:
        # Once one process has exited, torchrun sends the others SIGTERM, which says nothing of the cause.
        rank, status = min(
            ((rank, each.exitcode) for rank, each in failure.failures.items()),
            key=lambda each: (each[1] == -signal.SIGTERM, each[1] > 0),
        )
        if status < 0:
            hint = " The system does that when memory runs out." * (status == -signal.SIGKILL)
            click.echo(f"Error: Rank {rank} was ended by {signal.Signals(-status).name}.{hint}", err=True)
        sys.exit(max(status, 1))
