"""Queues: sources whose records are leased, trained in rounds, and then acknowledged."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from headrace.settings.base import Settings
from headrace.shards.parts import Origin, Piece
from headrace.store.paths import StorePath


class RoundSettings(Settings):
    round_size: PositiveInt = 256
    """Records in a round."""
    rounds_ahead: NonNegativeInt = 1
    """Rounds that are prepared while one trains."""
    round_wait: NonNegativeFloat = 30
    """Seconds to wait for a full round while samplers run."""
    follow: bool = False
    """Waits for samplers. Without it, `train.epochs` passes are made over the records that were eligible at
    the start."""
    max_trained_count: PositiveInt = 1
    """How often each record is trained, in each epoch."""
    retrained_interval: NonNegativeInt = 1
    """The steps that a record rests in between. If nothing else is left to take those steps, the rest is cut
    short."""
    lease_seconds: PositiveFloat = 300
    """How long the records of a trainer that has died stay leased."""


class PendingRecord(NamedTuple):
    """A record that has yet to be trained as often as it should."""

    id: str
    last_step: int | None
    """The global step at which it was last trained."""
    is_leased: bool


@dataclass(frozen=True)
class Lease:
    token: str
    ids: list[str]


class Queue(ABC):
    """Making one connects to nothing. Each method may be repeated, and called from several threads."""

    settings: RoundSettings

    @abstractmethod
    def list_pending(self, limit: int, holder: str | None = None) -> list[PendingRecord]:
        """The usable records that have been trained fewer than `limit` times, in a fixed order.

        The holder's own leases count, here and in `claim`, even once they have run out.
        """

    @abstractmethod
    def claim(self, wanted: Lease, holder: str, limit: int, rested: int) -> Lease:
        """Leases those that are still free, below `limit`, and last trained no later than step `rested`."""

    @abstractmethod
    def cut(self, ids: Sequence[str]) -> Iterator[tuple[Origin, Piece]]:
        """The records, with origins that hold their ids."""

    @abstractmethod
    def renew(self, lease: Lease) -> bool:
        """Whether all of its records are still held."""

    @abstractmethod
    def acknowledge(self, lease: Lease, step: int) -> None:
        """Counts one training of each record, and ends the lease."""

    @abstractmethod
    def fail(self, token: str, reasons: Mapping[str, str]) -> None:
        """Takes records out of the lease and out of the queue, each with its reason."""

    @abstractmethod
    def requeue(self, lease: Lease) -> None:
        """Ends the lease, and counts nothing."""

    @abstractmethod
    def release(self, holder: str, keep: Sequence[str]) -> None:
        """Ends the holder's leases, except for those with a token in `keep`."""

    @abstractmethod
    def register_consumer(self, holder: str) -> None:
        """Leaves a mark, by which a run knows the queue again at any address."""

    @abstractmethod
    def has_consumer(self, holder: str) -> bool: ...

    @abstractmethod
    def samplers(self) -> int | None:
        """How many are at work, or None if none has ever reported."""

    @abstractmethod
    def global_step(self) -> int:
        """The completed steps, plus 1."""

    @abstractmethod
    def publish(self, global_step: int, weights: StorePath | None) -> None:
        """The step never goes back."""

    @abstractmethod
    def close(self) -> None: ...
