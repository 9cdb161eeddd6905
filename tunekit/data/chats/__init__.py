"""Stage 2: a row's columns become a conversation that a chat template can write."""
