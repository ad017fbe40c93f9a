"""The built-in scorers. docs/reference/scorers.md says when each gives 1."""
