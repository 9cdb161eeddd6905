"""Stage 1: a dataset's location becomes a stream of raw rows."""

from tunekit.data.sources.opening import open_source as open_source
from tunekit.data.sources.record import Record as Record
from tunekit.data.sources.record import Source as Source
