"""What a run has leased. A round is written here before it is trained, so a restart can replay it."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from headrace import accounts
from headrace.accounts import Account
from headrace.leasing import Lease
from headrace.store import check_format, write_file

T = TypeVar("T", bound="_Versioned")

FORMAT = 1


class _Versioned(Struct, kw_only=True):
    format: int = FORMAT


class Start(_Versioned):
    holder: str
    first_step: int
    """The queue's global step when the run began."""
    snapshot: list[str] | None
    """Without `follow`, the records that were waiting then. Each epoch passes over these."""


class Round(_Versioned):
    number: int
    token: str
    ids: list[str]
    failed: dict[str, str]
    """The records that could not be converted, and why. They are not among `ids`."""
    manifest: str
    account: Account
    status: Literal["leased", "acknowledged", "discarded"] = "leased"
    last_step: int | None = None

    @property
    def lease(self) -> Lease:
        return Lease(self.token, self.ids)


class Journal:
    def __init__(self, run: Path) -> None:
        self._folder = run / "rounds"

    def start(self, first: Callable[[], tuple[int, list[str] | None]]) -> Start:
        path = self._folder / "start.json"
        if not path.exists():
            write_file(path, msgspec.json.encode(Start(uuid.uuid4().hex, *first())), durable=True)
        return _read(path, Start)

    def rounds(self) -> list[Round]:
        return [_read(path, Round) for path in sorted(self._folder.glob("[0-9]*.json"))]

    def write(self, entry: Round) -> None:
        write_file(self._folder / f"{entry.number:08d}.json", msgspec.json.encode(entry), durable=True)

    def summary(self) -> tuple[int, Account]:
        """The rounds that the model holds, and the account of their records."""
        held = [entry.account for entry in self.rounds() if entry.status == "acknowledged"]
        return len(held), accounts.total(held)


def _read(path: Path, shape: type[T]) -> T:
    data = path.read_bytes()
    check_format(str(path), msgspec.json.decode(data, type=_Versioned).format, FORMAT)
    return msgspec.json.decode(data, type=shape)
