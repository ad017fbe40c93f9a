"""Walks a manifest's samples, each with the record that it came from."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.manifest import Manifest, SourceEntry, Split
from headrace.plans.plan import Row
from headrace.plugin import View
from headrace.shards.groups import OpenGroup
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.workspace import Workspace


@dataclass(frozen=True)
class Sample:
    source: str
    record: str
    split: Split
    view: View


def iter_samples(
    workspace: Workspace, manifest: Manifest, sources: Sequence[SourceEntry]
) -> Iterator[Sample]:
    """In source order."""
    store = workspace.store
    for source in sources:
        kind = workspace.kind(manifest, source.kind)
        both = (_in_order(store, source, split) for split in ("train", "held_out"))
        for _, origin, split, row in heapq.merge(*both, key=lambda each: each[0]):
            yield Sample(source.name, origin, split, kind.show(source, row))


def _in_order(
    store: Store, source: SourceEntry, split: Split
) -> Iterator[tuple[tuple[int, int], str, Split, Row]]:
    """Each sample of a split: (its shard's number, its row there), its origin, the split, and itself."""
    for group, numbers in source.groups_with_shard_numbers(split):
        index, member = OpenGroup(store, group), 0
        for number, (shard, rows) in zip(numbers, index.by_shard(), strict=True):
            entry = source.shards[number]
            record_index = store.get_value(entry.record_index, RecordIndex)
            for row, record in zip(rows.tolist(), shard.column("record")[rows].tolist(), strict=True):
                yield (
                    (number, row),
                    record_index.origin(entry.origins, record),
                    split,
                    Row(group=index, members=np.array([member])),
                )
                member += 1
