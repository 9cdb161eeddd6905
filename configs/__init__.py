"""The bundled configs and their sample data."""
