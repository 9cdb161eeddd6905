"""Places in the repository."""

from pathlib import Path

SUPPORT = Path(__file__).parent
STORED, ROOT = SUPPORT.parent / "stored", SUPPORT.parents[1]
