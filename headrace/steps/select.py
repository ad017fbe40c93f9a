"""Decides what depends on more than one part: duplicates and the split. Then it publishes the manifest.

It reads hashes and lengths a few parts at a time, and never rewrites a shard.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, starmap
from pathlib import Path
from tempfile import NamedTemporaryFile

from headrace import manifest
from headrace.candidates import Candidates
from headrace.duplicates import Duplicates
from headrace.groups import Grouper
from headrace.manifest import Manifest, ShardEntry, SourceEntry
from headrace.parts import Part
from headrace.places import Place
from headrace.steps.tally import Tally
from headrace.store import Store
from headrace.threads import ahead
from headrace.workspace import Workspace


@dataclass(frozen=True)
class Prepared:
    manifest: Place
    built: int = 0
    incomplete: int | None = None
    """The first source of which only the leading parts were read."""


def select(workspace: Workspace, parts: Sequence[str]) -> Prepared:
    job, store = workspace.job, workspace.store
    listings = [workspace.listing(name)[0] for name in parts]
    firsts = [0, *accumulate(len(listing.parts) for listing in listings)]

    def candidates(source: int, *, verify: bool) -> Iterator[tuple[int, Candidates]]:
        def opened(part: Part) -> Candidates:
            if verify:
                store.verify(part.data)
            return Candidates(store, part, job.held_out_share(job.sources[source]))

        return enumerate(ahead(opened, listings[source].parts, store.threads), firsts[source])

    plugin = job.kinds[job.kind].plugin
    kind = plugin(workspace.recipes[job.kind], plugin.Options(), store)
    store.scratch.mkdir(parents=True, exist_ok=True)
    with (
        closing(Duplicates(store.scratch, [part for each in listings for part in each.parts])) as duplicates,
        NamedTemporaryFile(dir=store.scratch) as drops,
    ):
        if job.dedup == "exact":
            # Evaluation sources go first: a record that is on both sides must leave the training side.
            order = sorted(range(len(listings)), key=lambda source: job.sources[source].role != "eval")
            duplicates.find(pair for source in order for pair in candidates(source, verify=False))
        entries = []
        for number, (source, listing) in enumerate(zip(job.sources, listings, strict=True)):
            own, tally = job.kinds[source.kind], Tally(source, listing, drops)
            distinct = starmap(duplicates.drop, candidates(number, verify=True))
            entries.append(_entry(store, tally, own.plugin.select(own.settings, distinct), kind.capacity))
            entries[-1].tokens, entries[-1].trained_tokens = kind.token_counts(entries[-1])
            tally.check(own.plugin)
        contents = Manifest(
            manifest.FORMAT, job.kind, workspace.recipes, kind.capacity, job.shuffle, kind.bucketed, entries
        )
        drops.flush()
        path = manifest.publish(store, contents, Path(drops.name))
    built = sum(part.built for listing in listings for part in listing.parts)
    return Prepared(path, built, next((each.source for each in listings if not each.complete), None))


def _entry(store: Store, tally: Tally, parts: Iterable[Candidates], capacity: int) -> SourceEntry:
    train, held_out = Grouper(store, capacity), Grouper(store, capacity)
    for part in parts:
        tally.add(part)
        train.add(part.selection(part.alive & ~part.held))
        held_out.add(part.selection(part.alive & part.held))
    source, listing = tally.source, tally.listing
    shards = [ShardEntry(part.data, part.ledger, part.origins) for part in listing.parts]
    groups = train.finish(), held_out.finish()
    return SourceEntry(
        source.name, source.kind, source.weight, tally.account(), shards, *groups, listing.tables
    )
