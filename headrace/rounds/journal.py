"""What a run has leased. A round is written here before it is trained, so a restart can replay it."""

import uuid
from typing import Literal

import msgspec

from headrace.errors import JobError
from headrace.plans.seeds import derive_seed
from headrace.plugin.queue import Lease, Queue
from headrace.shards import accounting
from headrace.shards.accounting import Account
from headrace.store.paths import StorePath, sorted_glob, write_file
from headrace.store.versions import Versioned, read_versioned


class Start(Versioned):
    holder: str
    first_step: int
    """The queue's global step when the run began."""
    snapshot: list[str] | None
    """Without `follow`, the records that were waiting then. Each epoch passes over these."""


class Round(Versioned):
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

    def seed(self, of_job: int) -> int:
        return derive_seed(of_job, "round", self.number)


class Journal:
    def __init__(self, run: StorePath) -> None:
        self._folder = run / "rounds"

    def start(self, queue: Queue, name: str) -> Start:
        """`name` is the source's, for a message."""
        path, settings = self._folder / "start.json", queue.settings
        if not path.exists():
            snapshot = (
                None
                if settings.follow
                else [each.id for each in queue.list_pending(settings.max_trained_count)]
            )
            start = Start(uuid.uuid4().hex, queue.global_step(), snapshot)
            queue.register_consumer(start.holder)
            write_file(path, msgspec.json.encode(start), durable=True)
        start = read_versioned(path, Start)
        if not queue.has_consumer(start.holder):
            raise JobError(
                f"{name} is not the database that the unfinished run began on. "
                f"Point it back, or remove {self._folder.parent} to give that run up."
            )
        return start

    def rounds(self) -> list[Round]:
        return [read_versioned(path, Round) for path in sorted_glob(self._folder, "[0-9]*.json")]

    def write(self, entry: Round) -> None:
        write_file(self._folder / f"{entry.number:08d}.json", msgspec.json.encode(entry), durable=True)

    def summary(self) -> tuple[int, Account]:
        """The rounds that the model holds, and the account of their records."""
        held = [entry.account for entry in self.rounds() if entry.status == "acknowledged"]
        return len(held), accounting.sum_accounts(held)
