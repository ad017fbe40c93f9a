"""Reads the keys of the records in a split of a manifest."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from headrace.manifest import Split, read_manifest, read_topics
from headrace.shards.groups import GroupReader
from headrace.shards.parts import RecordIndex
from headrace.shards.topics import Keys, Mask, NearCopies, Topics, concat_keys, to_keys
from headrace.store import Store
from headrace.store.paths import StorePath


def iter_records(
    manifest: StorePath, split: Split, samples: Mapping[str, Mask] | None = None
) -> Iterator[tuple[int, Topics]]:
    """Yield the position of a source and the keys of some of its records, a shard at a time.

    `samples` restricts some groups, each named by its `Group.index`, to the samples that a mask selects.
    """
    store, contents = read_manifest(manifest)
    topic_names = read_topics(manifest).parts
    for position, source in enumerate(contents.sources):
        for group, shard_numbers in source.groups_with_shard_numbers(split):
            reader = GroupReader(store, group)
            is_selected = (samples or {}).get(group.index, np.ones(group.samples, bool))
            shard_of, row_of = reader.shard_of[is_selected], reader.row_of[is_selected]
            shards, starts = np.unique(shard_of, return_index=True)
            for shard, rows in zip(shards.tolist(), np.split(row_of, starts)[1:], strict=True):
                number = shard_numbers[shard]
                record_index = store.get_value(source.shards[number].record_index, RecordIndex)
                topics = Topics.load(
                    store, topic_names[position][number] if topic_names else "", record_index
                )
                yield position, topics.take(np.unique(reader.shard(shard).column("record")[rows]))


def list_identities(manifest: StorePath) -> Keys:
    """Return the identity of every record that a manifest has read, in any split or dropped."""
    store, contents = read_manifest(manifest)
    return read_identities(
        store, (shard.record_index for source in contents.sources for shard in source.shards)
    )


def read_identities(store: Store, record_indexes: Iterable[str]) -> Keys:
    """Return the identities in the record indexes of these names. A record that was not parsed has 0."""
    return concat_keys([to_keys(store.get_value(name, RecordIndex).identities) for name in record_indexes])


def read_near_copies(store: Store, manifest: StorePath) -> NearCopies:
    """Return the records that `dedup: near` has dropped from a manifest, which may be none."""
    name = read_topics(manifest).near_copies
    return NearCopies(*np.frombuffer(store.get(name) if name else b"", "<u8").reshape(2, -1))
