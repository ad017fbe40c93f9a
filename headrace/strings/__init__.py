"""Text helpers that depend on nothing else: URLs, redaction, decoding and escaping."""
