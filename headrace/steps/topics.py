"""The step that hashes the openings of conversations, and the assignment of topics that follows it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs

from headrace.dedup.openings import Openings, TopicFinder, hash_openings
from headrace.parallel.threads import prefetch_map
from headrace.plugin.kind import Dialogue, Kind
from headrace.plugin.registry import PluginRef
from headrace.runs.defaults import find_holdout
from headrace.shards.parts import Listing, Part, RecordIndex
from headrace.shards.topics import Topics
from headrace.steps.runner import PartContext, Step, run_always
from headrace.store.hashing import digest_value
from headrace.workspace import Workspace


@dataclass(frozen=True)
class HashOpenings(Step):
    """The step from a part's parsed records to their `Openings`."""

    name = "openings"
    kind: PluginRef[Kind[Any, Any]]

    def settings(self) -> object:
        return self.kind.code

    def build(self, context: PartContext) -> str:
        kind, record_index = self.kind.plugin, context.record_index()
        dialogues: list[Dialogue | None] = [None] * len(record_index.lines)
        for item in context.items(kind.record_type):
            dialogues[item.record] = kind.dialogue(item.value)
        return context.store.put_value(hash_openings(dialogues, record_index))


def assign_topics(workspace: Workspace, sources: Sequence[Listing]) -> list[Listing]:
    """Return the parsed parts of sources that have conversations, with `Part.topics` set.

    Openings are counted over all of them together, so that a conversation has the same topic in each.
    This changes no part's data, so it does not count as building one, and is done even in a dry run.
    """
    job, store = workspace.job, workspace.store
    hashed = [
        part
        for records in sources
        for part in run_always(
            workspace, HashOpenings(job.kinds[job.inputs[records.source].kind]), records
        ).parts
    ]

    def load_openings(part: Part) -> Openings:
        return store.get_value(part.data, Openings)

    def load_parts() -> Iterator[Openings]:
        return prefetch_map(load_openings, hashed, store.max_concurrent_reads)

    finder = TopicFinder(store.scratch, load_parts)

    def save_topics(part: Part) -> str:
        key = digest_value("topics", finder.cache_key, part.data, part.record_index)
        name = store.cache_get(key, str)
        if not (name and store.has(name)):
            record_index = store.get_value(part.record_index, RecordIndex)
            name = finder.find_topics(load_openings(part), record_index).save(store)
            store.cache_put(key, name)
        return name

    names = store.map(save_topics, hashed)
    workspace.used_objects.update(names)
    remaining = iter(names)
    return [
        records.with_parts([structs.replace(part, topics=next(remaining)) for part in records.parts])
        for records in sources
    ]


def count_shared_topics(workspace: Workspace, sources: Sequence[Listing]) -> list[tuple[int, int]]:
    """Return how many of each source's parsed records are held out, and how many of those on a trained topic.

    A training record that equals a held-out one does not count if `dedup` drops it.
    """
    store, job = workspace.store, workspace.job
    held_out, trained_parts = [], []
    for records in sources:
        holdout, held_out_parts = find_holdout(workspace, job.inputs[records.source]), []
        for part in records.parts:
            record_index = store.get_value(part.record_index, RecordIndex)
            topics = Topics.load(store, part.topics, record_index)
            is_held_out, is_parsed = topics.held_out_mask(record_index, holdout), topics.identities != 0
            held_out_parts.append(topics.take(is_parsed & is_held_out))
            trained_parts.append(topics.take(is_parsed & ~is_held_out))
        held_out.append(Topics.concat(held_out_parts))
    trained = Topics.concat(trained_parts)
    if job.dedup != "none":
        trained = trained.take(~np.isin(trained.identities, Topics.concat(held_out).identities))
    return [(len(each.keys), int(np.isin(each.keys, trained.keys).sum())) for each in held_out]
