"""Topics: what records are about. The records of one topic belong in one split, and count as one in a gate.

A record's topic is its `Kind.split_key`, or the group that its source's `fields` names. For conversations
`headrace.dedup.openings` finds it. docs/reference/held-out.md has the rules.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.shards.parts import RecordIndex
from headrace.store import Store

Keys = NDArray[np.uint64]
"""64-bit hashes, one for each record."""
Mask = NDArray[np.bool_]

_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)
"""Multiplying by this spreads a key evenly, although its highest bit may be a flag."""


def to_keys(hashes: bytes) -> Keys:
    """Return the first 64 bits of each of some concatenated 128-bit hashes."""
    return np.frombuffer(hashes, "<u8")[::2]


def hex_to_keys(digests: Iterable[str]) -> Keys:
    """Return the keys of some hashes that are written in hexadecimal."""
    return to_keys(bytes.fromhex("".join(digests)))


def concat_keys(arrays: list[NDArray[Any]]) -> Keys:
    """Concatenate any number of arrays of keys, even none."""
    return np.concatenate([np.empty(0, np.uint64), *arrays])


class Holdout(NamedTuple):
    """How one source is split."""

    fraction: float
    is_by_topic: bool
    """False for `holdout_by: record`, under which the split key alone decides."""
    validation_fraction: float = 0.0
    """The fraction of the remaining records that forms the validation split."""


class NearCopies(NamedTuple):
    """The identities of the records that were dropped as near duplicates, and of those that they resemble."""

    dropped: Keys
    originals: Keys

    def extend(self, identities: Keys) -> Keys:
        """Return the identities that a chain of near copies connects with any of `identities`."""
        linked = np.intersect1d(np.concatenate(self), identities)
        while True:
            is_linked = np.isin(self.dropped, linked) | np.isin(self.originals, linked)
            extended = np.union1d(self.dropped[is_linked], self.originals[is_linked])
            if len(extended) == len(linked):
                return extended
            linked = extended


class _StoredTopics(Struct):
    """The arrays of `Topics`, as little-endian bytes."""

    keys: bytes
    openings: bytes
    contents: bytes
    is_shared: bytes


@dataclass(frozen=True)
class Topics:
    """The keys by which the records of one part are related to others. Every array has shape `[records]`."""

    identities: Keys
    """The hash of the whole record."""
    keys: Keys
    """The record's topic."""
    openings: Keys
    """The topic that a conversation has by its prompts. It differs from `keys` if its group is named."""
    contents: Keys
    """The hash of a conversation's prompts and replies, which a new system prompt does not change."""
    is_shared: Mask
    """Whether the record is no more than an opening that many topics share."""

    @property
    def is_named(self) -> Mask:
        """Whether the record is a conversation whose data names its group."""
        return np.not_equal(self.keys, self.openings)

    @classmethod
    def load(cls, store: Store, name: str, record_index: RecordIndex) -> Self:
        """Load the topics that `save` stored. Without a `name`, each record's topic is its split key."""
        identities = to_keys(record_index.identities)
        if not name:
            keys = to_keys(record_index.split_keys)
            return cls(identities, keys, keys, identities, np.zeros(len(keys), bool))
        stored = store.get_value(name, _StoredTopics)
        keys, openings, contents = (
            np.frombuffer(data, "<u8") for data in (stored.keys, stored.openings, stored.contents)
        )
        return cls(identities, keys, openings, contents, np.frombuffer(stored.is_shared, bool))

    @classmethod
    def concat(cls, many: Sequence["Topics"]) -> Self:
        """Join the records of any number of parts, even none."""
        empty = concat_keys([])
        none = cls(empty, empty, empty, empty, np.empty(0, bool))
        return cls(*map(np.concatenate, zip(*(vars(each).values() for each in [none, *many]), strict=True)))

    def take(self, records: NDArray[Any]) -> Self:
        """Return the topics of some of the records, by their numbers or by a mask."""
        return type(self)(*(array[records] for array in vars(self).values()))

    def save(self, store: Store) -> str:
        """Store the topics, and return their name. The identities are in the record index already."""
        arrays = self.keys, self.openings, self.contents, self.is_shared
        return store.put_value(_StoredTopics(*(array.tobytes() for array in arrays)))

    def held_out_mask(self, record_index: RecordIndex, holdout: Holdout) -> Mask:
        """Return whether each record is held out. A shared opening is trained on, as are its sequels."""
        if not holdout.is_by_topic or holdout.fraction == 1:
            return record_index.held_out_mask(holdout.fraction)
        return record_index.held_out_mask(holdout.fraction, self.keys) & ~self.is_shared

    def validation_mask(self, record_index: RecordIndex, holdout: Holdout) -> Mask:
        """Return whether each record is in the validation split, by a draw that is apart from the above."""
        if not holdout.validation_fraction:
            return np.zeros(len(self.keys), bool)
        keys = self.keys if holdout.is_by_topic else to_keys(record_index.split_keys)
        is_drawn = keys * _SCRAMBLER / 2**64 < holdout.validation_fraction
        is_shared = self.is_shared & holdout.is_by_topic
        return np.asarray(is_drawn & ~is_shared & ~self.held_out_mask(record_index, holdout))

    def scored_mask(self, record_index: RecordIndex, holdout: Holdout) -> Mask:
        """Return whether each record is held out or in the validation split, and so is not trained on."""
        return self.held_out_mask(record_index, holdout) | self.validation_mask(record_index, holdout)
