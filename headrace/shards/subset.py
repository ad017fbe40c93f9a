"""Lists the records of a manifest's groups, and makes new groups of some of them. No shard is rewritten."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.shards.groups import Group, Grouper, GroupReader
from headrace.shards.topics import Keys, Mask, concat_keys
from headrace.store import Store


@dataclass(frozen=True)
class GroupRecords:
    """The records that some groups have samples of, in source order."""

    store: Store
    groups: Sequence[Group]
    identities: Keys
    tokens: NDArray[np.int64]
    """The sum of the lengths of each record's samples."""

    @classmethod
    def read(cls, store: Store, groups: Sequence[Group]) -> "GroupRecords":
        identities, tokens = [], [np.empty(0, np.int64)]
        for group in groups:
            reader = GroupReader(store, group)
            starts = np.flatnonzero(_is_first_of_record(reader))
            identities.append(read_sample_identities(reader)[starts])
            tokens.append(np.add.reduceat(reader.lengths, starts))
        return cls(store, groups, concat_keys(identities), np.concatenate(tokens))

    def regroup(self, is_chosen: Mask, capacity: int) -> list[Group]:
        """Return groups with all samples of the records that a mask over `identities` chooses."""
        grouper = Grouper(self.store, capacity)
        for reader, records in self._iter_sample_records():
            for selection in reader.select(is_chosen[records]):
                grouper.add(selection)
        return grouper.finish()

    def _iter_sample_records(self) -> Iterator[tuple[GroupReader, NDArray[np.int64]]]:
        """Yield each group, with the position in `identities` of the record of each of its samples."""
        last = -1
        for group in self.groups:
            reader = GroupReader(self.store, group)
            records = last + np.cumsum(_is_first_of_record(reader))
            last = int(records[-1])
            yield reader, records


def read_sample_identities(reader: GroupReader) -> Keys:
    """Return the identity of the record of each sample of a group."""
    return concat_keys([shard.identities()[rows] for shard, rows in reader.iter_shards()])


def _is_first_of_record(reader: GroupReader) -> Mask:
    """Return whether each sample begins a record. A record's samples follow one another."""
    places = reader.shard_of.astype(np.int64) << 32 | reader.column("record")
    return np.asarray(np.diff(places, prepend=-1) != 0)
