"""File names that are not UTF-8. Python holds their bytes as lone surrogates, which cannot be stored."""

import os
from pathlib import Path
from urllib.parse import unquote_to_bytes


def to_readable_name(name: str) -> str:
    r"""Return a name with each byte that is not UTF-8 written out, as in `caf\xe9.csv`."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def to_portable_path(path: Path) -> str:
    """Return a path as a text that can be stored: as it is if it is UTF-8, and else as a `file:` URI."""
    return str(path) if to_readable_name(str(path)) == str(path) else path.absolute().as_uri()


def from_portable_path(text: str) -> Path:
    """Return the path that `to_portable_path` was given."""
    return Path(
        os.fsdecode(unquote_to_bytes(text.removeprefix("file://"))) if text.startswith("file://") else text
    )
