"""Decides what depends on more than one part: duplicates, overlap and the split.

It reads hashes and lengths a few parts at a time, never rewrites a shard, and publishes the manifest.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from headrace import manifest
from headrace.dedup.passes import Deduplicator
from headrace.manifest import Manifest, ShardEntry, SourceEntry
from headrace.shards.candidates import Candidates
from headrace.shards.groups import Grouper
from headrace.shards.parts import Listing
from headrace.steps.tally import Tally
from headrace.store import Store
from headrace.store.paths import StorePath
from headrace.workspace import Workspace


@dataclass(frozen=True)
class PreparedData:
    manifest: StorePath
    built: int = 0
    incomplete: int | None = None
    """The first source of which only the leading parts were read."""


def select_samples(workspace: Workspace, listings: Sequence[Listing]) -> PreparedData:
    """Deduplicate, split and group the tokenized parts of all sources, and publish the manifest."""
    job, store = workspace.job, workspace.store
    plugin = job.kinds[job.kind].plugin
    kind = plugin(workspace.recipes[job.kind], plugin.Options(), store)
    store.scratch.mkdir(parents=True, exist_ok=True)
    with closing(Deduplicator(workspace, listings)) as sieve, NamedTemporaryFile(dir=store.scratch) as drops:
        sieve.sift()
        entries = []
        for number, source in enumerate(job.sources):
            own, tally = job.kinds[source.kind], Tally(source, listings[number], drops)
            distinct = (part for _, part in sieve.parts([number], verify=True))
            entries.append(_entry(store, tally, own.plugin.select(own.settings, distinct), kind.capacity))
            entries[-1].tokens, entries[-1].trained_tokens = kind.token_counts(entries[-1])
            tally.check(own.plugin)
        contents = Manifest(
            manifest.FORMAT,
            job.kind,
            workspace.recipes,
            kind.capacity,
            job.shuffle,
            kind.bucketed,
            entries,
            sieve.excluded,
        )
        drops.flush()
        path = manifest.publish_manifest(store, contents, Path(drops.name))
    built = sum(part.built for listing in listings[: len(job.sources)] for part in listing.parts)
    return PreparedData(path, built, next((each.source for each in listings if not each.complete), None))


def _entry(store: Store, tally: Tally, parts: Iterable[Candidates], capacity: int) -> SourceEntry:
    train, held_out = Grouper(store, capacity), Grouper(store, capacity)
    for part in parts:
        tally.add(part)
        train.add(part.selection(part.alive & ~part.held))
        held_out.add(part.selection(part.alive & part.held))
    source, listing = tally.source, tally.listing
    shards = [ShardEntry(part.data, part.record_index, part.origins) for part in listing.parts]
    groups = train.finish(), held_out.finish()
    return SourceEntry(
        source.name, source.kind, source.weight, tally.account(), shards, *groups, listing.tables
    )
