"""The bundled hooks: all that a run does beside its steps."""
