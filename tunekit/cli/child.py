"""What a fresh process of `tunekit autotune` runs."""

import sys
from pathlib import Path

from tunekit.autotune.children import serve
from tunekit.cli.worker import among_others

if __name__ == "__main__":
    serve(Path(sys.argv[1]), among_others())
