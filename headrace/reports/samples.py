"""Iterates over a manifest's samples for display, each with the record that it came from."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.manifest import Manifest, SourceEntry, Split
from headrace.plans.plan import Row
from headrace.plugin import View
from headrace.shards.groups import GroupReader
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.workspace import Workspace


@dataclass(frozen=True)
class Sample:
    """One sample as `headrace inspect` and the report show it."""

    source: str
    record: str
    """The origin of its record, such as `data.jsonl:12`."""
    split: Split
    view: View


class _SampleRef(NamedTuple):
    """A sample that has not been decoded yet."""

    position: tuple[int, int]
    """The number of its shard in the source, and its row in that shard."""
    origin: str
    split: Split
    row: Row
    """A batch row that holds only this sample, for `Kind.show`."""


def iter_samples(
    workspace: Workspace, manifest: Manifest, sources: Sequence[SourceEntry]
) -> Iterator[Sample]:
    """Yield the samples of each source in the order in which they were read, with both splits merged."""
    for source in sources:
        kind = workspace.create_kind(manifest, source.kind)
        train = _iter_split(workspace.store, source, "train")
        held_out = _iter_split(workspace.store, source, "held_out")
        for ref in heapq.merge(train, held_out, key=lambda ref: ref.position):
            yield Sample(source.name, ref.origin, ref.split, kind.show(source, ref.row))


def _iter_split(store: Store, source: SourceEntry, split: Split) -> Iterator[_SampleRef]:
    """Yield the samples of one split in order of position."""
    for group, shard_numbers in source.groups_with_shard_numbers(split):
        open_group = GroupReader(store, group)
        member = 0  # the sample's number within the group
        for shard_number, (shard, shard_rows) in zip(shard_numbers, open_group.iter_shards(), strict=True):
            entry = source.shards[shard_number]
            record_index = store.get_value(entry.record_index, RecordIndex)
            records = shard.column("record")[shard_rows]
            for shard_row, record in zip(shard_rows.tolist(), records.tolist(), strict=True):
                origin = record_index.origin(entry.origins, record)
                row = Row(group=open_group, sample_indices=np.array([member]))
                yield _SampleRef((shard_number, shard_row), origin, split, row)
                member += 1
