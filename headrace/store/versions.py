"""Every stored format carries a version."""

from typing import Protocol, TypeVar

import msgspec

from headrace.errors import JobError


class Versioned(msgspec.Struct, kw_only=True):
    """The base of the small JSON files that are kept for good."""

    format: int = 1


class _Readable(Protocol):
    def read_bytes(self) -> bytes: ...


V = TypeVar("V", bound=Versioned)


def read_versioned(path: _Readable, shape: type[V]) -> V:
    try:
        data = path.read_bytes()
        check_format(str(path), msgspec.json.decode(data, type=Versioned).format, 1)
        return msgspec.json.decode(data, type=shape)
    except msgspec.DecodeError as error:
        raise JobError(f"{path} is damaged ({error}). Restore it from a copy, or remove it.") from None


def check_format(what: str, found: object, supported: int) -> None:
    if found != supported:
        raise JobError(f"{what} has format version {found}, but this Headrace reads version {supported}.")
