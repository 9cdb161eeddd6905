"""Stage 4: tokenised rows become numbered examples, with an index and a cache on disk."""
