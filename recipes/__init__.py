"""The bundled recipes: short scripts, each with a `build(cfg)`, that `tunekit cp` hands to users."""
