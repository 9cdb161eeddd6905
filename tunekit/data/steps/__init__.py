"""Stage 6: examples are split into training and validation, and dealt into optimizer steps."""
