"""`tunekit autotune`: the search for the fastest `Plan` that fits."""

__all__: list[str] = []
