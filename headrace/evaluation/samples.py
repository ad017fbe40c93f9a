"""Finds the samples of some records in a manifest, and the records whose equal prompts have other replies."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.manifest import Manifest, SourceEntry, read_manifest
from headrace.plans.plan import Row
from headrace.plugin.examples import Exchange, HasExamples
from headrace.runs.records import iter_records
from headrace.shards.groups import GroupReader
from headrace.shards.parts import Origin, RecordIndex
from headrace.shards.topics import Keys, Topics
from headrace.store import Store
from headrace.store.hashing import fingerprint
from headrace.store.paths import StorePath
from headrace.store.spill import find_repeated


class Located(NamedTuple):
    """A sample, with the record that it came from."""

    identity: int
    source: SourceEntry
    origin: Origin
    offset: int
    row: Row

    @property
    def record(self) -> str:
        return self.origin.at(self.offset)

    @property
    def key(self) -> tuple[str, str, int]:
        """The same for all samples of its record."""
        return self.source.name, self.record, self.identity

    def read_exchange(self, kind: object) -> Exchange | None:
        return kind.read_exchange(*self.row.samples[0]) if isinstance(kind, HasExamples) else None


def locate(store: Store, contents: Manifest, identities: Keys) -> Iterator[Located]:
    """Yield every sample of the records of both splits that have one of these identities."""
    for source in contents.sources:
        for group, numbers in (
            *source.groups_with_shard_numbers("train"),
            *source.groups_with_shard_numbers("held_out"),
        ):
            reader, first = GroupReader(store, group), 0
            for number, (shard, rows) in zip(numbers, reader.iter_shards(), strict=True):
                keys, entry = shard.identities()[rows], source.shards[number]
                positions = np.flatnonzero(np.isin(keys, identities))
                records = shard.column("record")[rows[positions]].tolist()
                if records:
                    index = store.get_value(entry.record_index, RecordIndex)
                for record, position in zip(records, positions.tolist(), strict=True):
                    origin, row = (
                        entry.origins[index.pieces[record]],
                        Row(group=reader, sample_indices=np.array([first + position])),
                    )
                    yield Located(int(keys[position]), source, origin, index.lines[record], row)
                first += len(rows)


def locate_last(store: Store, contents: Manifest, identities: Keys) -> list[Located]:
    """Return the last sample of each of those records."""
    samples = locate(store, contents, identities) if len(identities) else ()
    return list({each.key: each for each in samples}.values())


def find_conflicts(manifest: StorePath, kind: object, among: Keys | None) -> list[list[list[Located]]]:
    """Return, for each prompt that has several different replies, the records of each reply, rarest first.

    Only records that open alike are compared, token by token, and with `among` only those that open like one
    of these.
    """
    if not isinstance(kind, HasExamples):
        return []
    records = Topics.concat(
        [each for split in ("train", "held_out") for _, each in iter_records(manifest, split)]
    )
    openings = find_repeated(records.openings)
    if among is not None:
        openings = np.intersect1d(openings, records.openings[np.isin(records.identities, among)])
    candidates = records.identities[np.isin(records.openings, openings)]
    by_prompt: dict[object, dict[bytes, list[Located]]] = defaultdict(lambda: defaultdict(list))
    for located in locate_last(*read_manifest(manifest), candidates):
        if exchange := located.read_exchange(kind):
            prompt, reply = (fingerprint(ids.astype("<u4").tobytes()) for ids in exchange[:2])
            by_prompt[prompt, *exchange.images][reply].append(located)
    return [sorted(replies.values(), key=len) for replies in by_prompt.values() if len(replies) > 1]
