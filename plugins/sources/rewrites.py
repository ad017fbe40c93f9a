"""Notices a file that is rewritten while it is read. Appending to it is fine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.errors import HeadraceError, JobError

_SAMPLES = 8
_SAMPLE_BYTES = 4096


def rewritten_error(name: str) -> HeadraceError:
    """Return the error for such a file. It is no `JobError`, so that a flow reads the file again."""
    return HeadraceError(
        f"{name} was rewritten while it was read, so records may be missing. Run the job again once it is "
        "complete. To avoid this, write it under another name, and then rename it."
    )


@contextmanager
def check_not_rewritten(name: str, path: Path) -> Iterator[None]:
    """Raise `rewritten_error` after the block, or in place of its `JobError`, if the file is rewritten."""
    try:
        before = path.stat()
        samples = _read_samples(path, before.st_size)
    except OSError:  # the reader reports that
        yield
        return

    def check() -> None:
        try:
            after = path.stat()
            is_untouched = (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)
            is_kept = is_untouched or after.st_size > before.st_size
            is_kept = is_kept and _read_samples(path, before.st_size) == samples
        except OSError:
            is_kept = False
        if not is_kept:
            raise rewritten_error(name) from None

    try:
        yield
    except JobError:
        check()
        raise
    check()


def _read_samples(path: Path, size: int) -> list[bytes]:
    """Read evenly spaced stretches of a file's first `size` bytes, from its start to its end."""
    length = min(_SAMPLE_BYTES, size)
    with path.open("rb") as file:
        return [
            os.pread(file.fileno(), length, (size - length) * n // (_SAMPLES - 1)) for n in range(_SAMPLES)
        ]
