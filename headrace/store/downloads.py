"""Notes which downloads and unpacked archives a command reads: for `gc` to keep, or to discard at its end."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from headrace.store.local import touch


@dataclass
class Downloads:
    """The folders in `downloads` and `unpacked` that a block has used."""

    used: set[Path] = field(default_factory=set)
    must_go: bool = False
    """Whether they hold, or may hold, personal data or an erased record."""
    discarded: set[Path] = field(default_factory=set)
    """Those of the blocks within it that must go."""


_innermost: ContextVar[Downloads | None] = ContextVar("downloads", default=None)


@contextmanager
def record_downloads(*, must_go: bool = False) -> Iterator[Downloads]:
    """Yield the record of each folder that `use_download` is given in this context.

    Those that must go are deleted when the outermost block ends, since several sources may read one download.
    """
    outer, downloads = _innermost.get(), Downloads(must_go=must_go)
    token = _innermost.set(downloads)
    try:
        yield downloads
    finally:
        _innermost.reset(token)
        discarded = downloads.discarded | (downloads.used if downloads.must_go else set())
        if outer:
            outer.used |= downloads.used
            outer.discarded |= discarded
        else:
            for folder in filter(Path.exists, discarded):
                shutil.rmtree(folder)


def use_download(folder: Path) -> bool:
    """Mark a folder in `downloads` or `unpacked` as in use, and return whether it exists."""
    if downloads := _innermost.get():
        downloads.used.add(folder)
    return touch(folder)
