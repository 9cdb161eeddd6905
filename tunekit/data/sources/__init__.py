"""Turns a dataset's location into a stream of raw rows."""

from tunekit.data.sources.opening import open_source
from tunekit.data.sources.record import Record, Source

__all__ = ["Record", "Source", "open_source"]
