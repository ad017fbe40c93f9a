"""The JSON Schema and the reference page of job files, both generated from the settings classes."""
