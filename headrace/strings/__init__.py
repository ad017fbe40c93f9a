"""String functions that import nothing else from Headrace: URLs, redaction, decoding and escaping."""
