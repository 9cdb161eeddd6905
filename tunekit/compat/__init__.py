"""Other systems' configs in, native configs out."""

__all__: list[str] = []
