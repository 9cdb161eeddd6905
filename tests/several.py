"""Runs many commands in one set of real processes, since starting those takes longer than a tiny run."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_all(processes, runs, folder="."):
    """Each of `runs` is a recipe, `--config`, a config and overrides."""
    Path(folder, "runs.json").write_text(json.dumps([list(map(str, each)) for each in runs]))
    flags = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, __file__]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    options = {"cwd": folder, "env": os.environ | loopback | {"TUNEKIT_CACHE": ".cache"}, "timeout": 600}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr
    return result


if __name__ == "__main__":
    from tunekit import launch, world
    from tunekit.cli.worker import among_others

    with among_others():
        for recipe, _, config, *overrides in json.loads(Path("runs.json").read_text()):
            launch.build(recipe, config, overrides).run()
            world.gathered(None)
