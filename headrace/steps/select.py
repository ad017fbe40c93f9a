"""The work of the `select` task: deduplicates, decontaminates and splits, and publishes the manifest.

These decisions depend on more than one part, so they are not cached like a `Step`. They need only hashes and
lengths, which are read a few parts at a time. No shard is rewritten: the manifest lists the rows to use.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from msgspec import structs

from headrace import manifest
from headrace.dedup.passes import Deduplicator
from headrace.manifest import Manifest, ManifestTopics, ShardEntry, SourceEntry
from headrace.shards.candidates import Candidates
from headrace.shards.groups import Group, Grouper
from headrace.shards.parts import Listing
from headrace.steps.tally import SourceTally
from headrace.store import Store
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


@dataclass(frozen=True)
class PreparedData:
    """The result of the `select` task."""

    manifest: StorePath
    parts_built: int = 0
    """The number of parts for which at least one step was not cached."""
    first_incomplete_source: int | None = None
    """The index of the first source of which only the leading parts were read, as in a preview."""


def select_samples(workspace: Workspace, listings: Sequence[Listing]) -> PreparedData:
    """Deduplicate, split and group the tokenized parts of all sources, and publish the manifest."""
    job, store = workspace.job, workspace.store
    plugin = job.kinds[job.kind].plugin
    job_kind = plugin(workspace.recipes[job.kind], plugin.Options(), store)
    store.scratch.mkdir(parents=True, exist_ok=True)
    with (
        closing(Deduplicator(workspace, listings)) as deduplicator,
        NamedTemporaryFile(dir=store.scratch) as drops_file,
    ):
        deduplicator.run_passes()
        entries, validation_entries = [], []
        for number, source in enumerate(job.sources):
            source_kind = job.kinds[source.kind]
            tally = SourceTally(source, listings[number], drops_file)
            deduplicated = (
                part.hold_out_validation() for _, part in deduplicator.iter_parts([number], verify=True)
            )
            parts = source_kind.plugin.select(source_kind.settings, deduplicated)
            entry, validation = _build_source_entry(store, tally, parts, job_kind.capacity)
            entry.tokens, entry.trained_tokens = job_kind.token_counts(entry)
            tally.check(source_kind.plugin)
            entries.append(entry)
            validation_entries.append(structs.replace(entry, held_out=validation))
        contents = Manifest(
            manifest.FORMAT,
            job.kind,
            workspace.recipes,
            job_kind.capacity,
            job.shuffle,
            job_kind.bucketed,
            entries,
            deduplicator.excluded_counts,
        )
        drops_file.flush()
        near_copies = deduplicator.near_copies
        topics = ManifestTopics(
            [[part.topics for part in listing.parts] for listing in listings[: len(job.sources)]],
            store.put(np.stack(near_copies).tobytes()) if len(near_copies.dropped) else "",
        )
        if job.needs_validation:
            sibling = structs.replace(contents, sources=validation_entries)
            contents.validation = manifest.publish_manifest(
                store, sibling, Path(drops_file.name), topics
            ).stem
        path = manifest.publish_manifest(store, contents, Path(drops_file.name), topics)
    parts_built = sum(part.built for listing in listings[: len(job.sources)] for part in listing.parts)
    first_incomplete = next((listing.source for listing in listings if not listing.complete), None)
    return PreparedData(path, parts_built, first_incomplete)


def _build_source_entry(
    store: Store, tally: SourceTally, parts: Iterable[Candidates], capacity: int
) -> tuple[SourceEntry, list[Group]]:
    """Count a source's records and group its rows. Return its manifest entry and its validation groups."""
    train, held_out, validation = (Grouper(store, capacity) for _ in range(3))
    for part in parts:
        tally.add(part)
        train.add(part.select_rows(part.is_kept & ~part.is_held_out))
        held_out.add(part.select_rows(part.is_kept & part.is_held_out & ~part.is_validation))
        if part.is_validation.any():
            validation.add(part.select_rows(part.is_kept & part.is_validation))
    source, listing = tally.source, tally.listing
    shards = [ShardEntry(part.data, part.record_index, part.origins) for part in listing.parts]
    groups = train.finish(), held_out.finish()
    entry = SourceEntry(
        source.name, source.kind, source.weight, tally.account(), shards, *groups, listing.tables
    )
    return entry, validation.finish()
