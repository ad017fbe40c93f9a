"""Notes which downloads and unpacked archives a preparation reads, so that `gc` keeps those."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from headrace.store.local import touch

_used_names: ContextVar[set[str]] = ContextVar("used_downloads")


@contextmanager
def record_downloads() -> Iterator[set[str]]:
    """Yield a set that gets the name of each folder that `use_download` is given in this context."""
    names: set[str] = set()
    token = _used_names.set(names)
    try:
        yield names
    finally:
        _used_names.reset(token)


def use_download(folder: Path) -> bool:
    """Mark a folder in `downloads` or `unpacked` as in use, and return whether it exists."""
    _used_names.get(set()).add(folder.name)
    return touch(folder)
