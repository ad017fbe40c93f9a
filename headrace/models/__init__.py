"""Finding a model's files, and loading its weights."""

from headrace.models.resolve import Model

__all__ = ["Model"]
