"""What a run has leased. A round is written here before it is trained, so a restart can replay it."""

import uuid
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from headrace import accounts
from headrace.accounts import Account
from headrace.errors import JobError
from headrace.leasing import Lease, Queue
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

    def start(self, queue: Queue, name: str) -> Start:
        """`name` is the source's, for a message."""
        path, settings = self._folder / "start.json", queue.settings
        if not path.exists():
            snapshot = (
                None if settings.follow else [each.id for each in queue.survey(settings.max_trained_count)]
            )
            start = Start(uuid.uuid4().hex, queue.global_step(), snapshot)
            queue.enrol(start.holder)
            write_file(path, msgspec.json.encode(start), durable=True)
        start = _read(path, Start)
        if not queue.knows(start.holder):
            raise JobError(
                f"{name} is not the database that the unfinished run began on. "
                f"Point it back, or remove {self._folder.parent} to give that run up."
            )
        return start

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
