"""Format versions. Every stored format has one, so that no release misreads the files of another."""

from typing import Protocol, TypeVar

import msgspec

from headrace.errors import DamagedFileError, JobError


class Versioned(msgspec.Struct, kw_only=True):
    """The base class of the small JSON files that are permanent, unlike cache entries."""

    format: int = 1
    """The version of the file's format."""


class _Readable(Protocol):
    """A `Path` or a `Url`. Importing `StorePath` here would make an import cycle."""

    def read_bytes(self) -> bytes: ...


V = TypeVar("V", bound=Versioned)


def read_versioned(
    path: _Readable, struct_type: type[V], *, cure: str = "Restore it from a copy, or remove it."
) -> V:
    """Read a JSON file as `struct_type`.

    Raise `DamagedFileError`, which ends with `cure`, if it is corrupt, and `JobError` for another version.
    """
    try:
        data = path.read_bytes()
        check_format(str(path), msgspec.json.decode(data, type=Versioned).format, 1)
        return msgspec.json.decode(data, type=struct_type)
    except msgspec.DecodeError as error:
        raise DamagedFileError(f"{path} is corrupt ({error}). {cure}") from None


def check_format(label: str, version: object, supported: int) -> None:
    """Raise `JobError` unless `version` is the supported one. `label` names the data in the message."""
    if version != supported:
        raise JobError(f"{label} has format version {version}, but this Headrace reads version {supported}.")
