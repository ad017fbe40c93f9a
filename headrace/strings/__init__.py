"""String functions that import nothing else from Headrace: URLs, keys, decoding and escaping."""
