"""The contract of a queue: a source whose records are leased, trained in rounds, and then acknowledged."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from headrace.settings.base import Settings
from headrace.shards.parts import Origin, Piece
from headrace.store.paths import StorePath


class RoundSettings(Settings):
    """The keys that every queue has."""

    round_size: PositiveInt = 256
    """The number of records in a round."""
    rounds_ahead: NonNegativeInt = 1
    """How many rounds are prepared while one is being trained."""
    round_wait: NonNegativeFloat = 30
    """How many seconds to wait for a full round while samplers are running."""
    follow: bool = False
    """Keeps training as samplers add records, until they have all ended. Without it, the run makes
    `train.epochs` passes over the records that were eligible at its start."""
    max_trained_count: PositiveInt = 1
    """How many times each record is trained in each epoch."""
    retrained_interval: NonNegativeInt = 1
    """How many steps must pass before a record is trained again. If no other records are left to fill them,
    the wait is cut short."""
    lease_seconds: PositiveFloat = 300
    """How many seconds the records of a trainer that has died stay leased."""


class PendingRecord(NamedTuple):
    """A record that has not yet been trained as many times as it should be."""

    id: str
    last_step: int | None
    """The global step at which it was last trained."""
    is_leased: bool


@dataclass(frozen=True)
class Lease:
    """A claim on some records, which no other trainer may take until it ends or expires."""

    token: str
    ids: list[str]


class Queue(ABC):
    """A store of records that trainers lease. Only built-in plugins may implement it.

    A trainer claims records, trains on them, saves a checkpoint, and only then acknowledges them. So that it
    can recover from a crash at any point, every method must be idempotent. Methods are called from several
    threads, and the constructor must not connect. A `holder` is the id of one run.
    """

    settings: RoundSettings

    @abstractmethod
    def list_pending(self, limit: int, holder: str | None = None) -> list[PendingRecord]:
        """Return the eligible records that have been trained fewer than `limit` times, in a fixed order.

        The holder's own leases count as held even after they have expired, here and in `claim`.
        """

    @abstractmethod
    def claim(self, wanted: Lease, holder: str, limit: int, rested: int) -> Lease:
        """Lease those of the wanted records that are still available, and return the lease that was granted.

        A record is available if it is not leased, has been trained fewer than `limit` times, and was last
        trained no later than step `rested`.
        """

    @abstractmethod
    def cut(self, ids: Sequence[str]) -> Iterator[tuple[Origin, Piece]]:
        """Yield the records as `Source.cut` would, with their ids in `Origin.ids`."""

    @abstractmethod
    def renew(self, lease: Lease) -> bool:
        """Extend a lease, and return whether it still holds all of its records."""

    @abstractmethod
    def acknowledge(self, lease: Lease, step: int) -> None:
        """Count each record as trained once more, at the global step `step`, and end the lease."""

    @abstractmethod
    def fail(self, token: str, reasons: Mapping[str, str]) -> None:
        """Remove records from the lease and from the queue. `reasons` maps their ids to the causes."""

    @abstractmethod
    def requeue(self, lease: Lease) -> None:
        """End the lease without counting its records as trained."""

    @abstractmethod
    def release(self, holder: str, keep: Sequence[str]) -> None:
        """End all of the holder's leases, except those whose token is in `keep`."""

    @abstractmethod
    def register_consumer(self, holder: str) -> None:
        """Record the holder in the queue, so that a resumed run can recognise the queue at any address."""

    @abstractmethod
    def has_consumer(self, holder: str) -> bool:
        """Return whether `register_consumer` has recorded the holder here."""

    @abstractmethod
    def samplers(self) -> int | None:
        """Return how many samplers are running, or None if none has ever reported."""

    @abstractmethod
    def global_step(self) -> int:
        """Return the number of completed steps over all runs, plus 1."""

    @abstractmethod
    def publish(self, global_step: int, weights: StorePath | None) -> None:
        """Tell the samplers the global step, which never decreases, and where the newest weights are."""

    @abstractmethod
    def close(self) -> None:
        """Disconnect, and interrupt any call that is waiting out an outage."""
