"""Stage 3: a conversation becomes token ids, with a mask of those that are trained."""
