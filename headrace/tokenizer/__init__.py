"""Tokenizers: resolved once with `transformers`, then used from the store without it."""
