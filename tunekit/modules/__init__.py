"""The parts of a decoder. They are internal: build models with `tunekit.models`."""

__all__: list[str] = []
