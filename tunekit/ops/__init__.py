"""The operations of a decoder. Each is a reference in plain torch, and its fast forms, behind one function.

`choice` picks the forms for a run, and a `Backend` carries them. All of this is internal.
"""

__all__: list[str] = []
