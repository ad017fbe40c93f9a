"""Tokenizers. Each is loaded once with `transformers` and stored, so that workers need not import that."""
