"""Content-addressed files, in a local folder or an object store."""

from headrace.store.objects import Store

__all__ = ["Store"]
