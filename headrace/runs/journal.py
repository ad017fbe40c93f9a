"""The write-ahead log of a run on a queue. A round is saved before training, so it can be replayed."""

import uuid
from typing import Literal, NamedTuple

import msgspec

from headrace.errors import JobError
from headrace.plans.seeds import derive_seed
from headrace.plugin.queue import Lease, Queue
from headrace.shards import accounting
from headrace.shards.accounting import Account
from headrace.store.paths import StorePath, sorted_glob, write_file
from headrace.store.versions import Versioned, read_versioned


class RunStart(Versioned):
    """What a run fixes when it first connects to its queue, and keeps through restarts."""

    holder: str
    """The random id under which the run holds its leases."""
    first_step: int
    """The queue's global step when the run began."""
    snapshot: list[str] | None
    """The ids of the records that were pending then, which each epoch passes over. None with `follow`."""


class Round(Versioned):
    """One lease of records, and the manifest that was prepared from them."""

    number: int
    """Counted from 0. Log messages count from 1."""
    token: str
    """The lease's token."""
    ids: list[str]
    failed: dict[str, str]
    """By id, why a record could not be converted. These records are not among `ids`."""
    manifest: str
    account: Account
    status: Literal["leased", "acknowledged", "discarded"] = "leased"
    """`acknowledged` once a checkpoint holds its training, or `discarded` if its records were given up."""
    last_step: int | None = None
    """For an acknowledged round, the global step at which its training ended."""

    @property
    def lease(self) -> Lease:
        return Lease(self.token, self.ids)

    def seed(self, job_seed: int) -> int:
        """Return the seed with which the round's samples are shuffled."""
        return derive_seed(job_seed, "round", self.number)


class RoundTotals(NamedTuple):
    """The number of a run's acknowledged rounds, and the account of their records."""

    num_rounds: int
    account: Account


class Journal:
    """The files in a run's `rounds` folder: start.json, and one for each round. Every write is durable."""

    def __init__(self, run_folder: StorePath) -> None:
        self._folder = run_folder / "rounds"

    def start_or_resume(self, queue: Queue, source_name: str) -> RunStart:
        """Return the run's start. A new run first registers with the queue, and takes its snapshot.

        Raises `JobError` if the run began on another queue.
        """
        path = self._folder / "start.json"
        if not path.exists():
            snapshot = None
            if not queue.settings.follow:
                snapshot = [record.id for record in queue.list_pending(queue.settings.max_trained_count)]
            start = RunStart(uuid.uuid4().hex, queue.global_step(), snapshot)
            queue.register_consumer(start.holder)
            write_file(path, msgspec.json.encode(start), durable=True)
        start = read_versioned(path, RunStart)
        if not queue.has_consumer(start.holder):
            raise JobError(
                f"{source_name} is not the database that the unfinished run began on. "
                f"Point it back, or remove {self._folder.parent} to give that run up."
            )
        return start

    def rounds(self) -> list[Round]:
        """Return all rounds in order, whatever their status."""
        return [read_versioned(path, Round) for path in sorted_glob(self._folder, "[0-9]*.json")]

    def write(self, entry: Round) -> None:
        """Add a round, or replace the one with its number."""
        write_file(self._folder / f"{entry.number:08d}.json", msgspec.json.encode(entry), durable=True)

    def totals(self) -> RoundTotals:
        """Add up the acknowledged rounds, which are those that the model has learnt from."""
        accounts = [entry.account for entry in self.rounds() if entry.status == "acknowledged"]
        return RoundTotals(len(accounts), accounting.sum_accounts(accounts))
