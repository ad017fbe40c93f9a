"""Decides what depends on more than one part: duplicates and the split. Then it publishes the manifest.

It reads hashes and lengths, and never rewrites a shard.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from headrace import manifest
from headrace.accounts import ALWAYS_TOLERATED, DUPLICATE, Account, DropLine, examples
from headrace.candidates import Candidates
from headrace.errors import Drop, JobError
from headrace.groups import build_groups
from headrace.job import JobSource
from headrace.manifest import Manifest, ShardEntry, SourceEntry
from headrace.parts import Listing
from headrace.store import Store
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    manifest: Path
    built: int = 0
    incomplete: int | None = None
    """The first source of which only the leading parts were read."""


def select(workspace: Workspace, parts: Sequence[str]) -> Prepared:
    job, store = workspace.job, workspace.store
    listings = [workspace.listing(name)[0] for name in parts]
    with ThreadPoolExecutor(workspace.pool.workers) as threads:  # verifying the shards is most of this
        records = [
            list(threads.map(partial(Candidates, store, share=job.held_out_share(source)), listing.parts))
            for source, listing in zip(job.sources, listings, strict=True)
        ]
    if job.dedup == "exact":
        # Evaluation sources go first: a record that is on both sides must leave the training side.
        order = sorted(range(len(records)), key=lambda source: job.sources[source].role != "eval")
        _drop_duplicates([part for source in order for part in records[source]])

    plugin = job.kinds[job.kind].plugin
    kind = plugin(workspace.recipes[job.kind], plugin.Options(), store)
    entries: list[SourceEntry] = []
    drops: list[DropLine] = []
    for source, listing, source_parts in zip(job.sources, listings, records, strict=True):
        job.kinds[source.kind].plugin.select(job.kinds[source.kind].settings, source_parts)
        entry = _entry(store, source, listing, source_parts, kind.capacity)
        entry.tokens, entry.trained_tokens = kind.token_counts(entry)
        lines = _drop_lines(source, source_parts)
        # What waits in a queue changes by the minute, so no moment of it can fail the job.
        whole = listing.complete and not source.leased
        if whole:
            _check_by_kind(workspace, source, entry.account, lines)
        by_hash = not any(any(part.ledger.sides) for part in source_parts)
        _check(source, entry.account, lines, whole, by_hash)
        entries.append(entry)
        drops += lines

    contents = Manifest(
        manifest.FORMAT, job.kind, workspace.recipes, kind.capacity, job.shuffle, kind.bucketed, entries
    )
    path = manifest.publish(store, contents, msgspec.json.Encoder().encode_lines(drops))
    built = sum(part.built for listing in listings for part in listing.parts)
    return Prepared(path, built, next((each.source for each in listings if not each.complete), None))


def _drop_duplicates(parts: Sequence[Candidates]) -> None:
    """Of records with equal identities, keeps the first."""
    if not parts:
        return
    alive = [np.flatnonzero(part.alive) for part in parts]
    pairs = zip(parts, alive, strict=True)
    hashes = np.concatenate([np.frombuffer(p.ledger.identities, "<u8").reshape(-1, 2)[a] for p, a in pairs])
    # Sorting one half of the hashes is quick, and leaves few candidates to compare whole.
    halves = np.sort(hashes[:, 0])
    candidates = np.flatnonzero(np.isin(hashes[:, 0], halves[1:][halves[1:] == halves[:-1]]))
    owners = np.repeat(np.arange(len(parts)), [len(records) for records in alive])[candidates].tolist()
    records = np.concatenate(alive)[candidates].tolist()
    first: dict[bytes, tuple[int, int]] = {}
    for owner, record in zip(owners, records, strict=True):
        part = parts[owner]
        original = first.setdefault(part.ledger.identity(record), (owner, record))
        if original != (owner, record):
            detail = f"same as {parts[original[0]].origin(original[1])}"
            part.drop_record(record, Drop(DUPLICATE, detail))


def _entry(
    store: Store, source: JobSource, listing: Listing, parts: list[Candidates], capacity: int
) -> SourceEntry:
    held = [part.alive & part.held for part in parts]
    kept = [part.alive & ~mask for part, mask in zip(parts, held, strict=True)]
    account = Account(
        read=sum(len(part.alive) for part in parts),
        kept=sum(int(mask.sum()) for mask in kept),
        held_out=sum(int(mask.sum()) for mask in held),
        dropped=dict(Counter(drop.reason for part in parts for drop in part.dropped.values())),
        notes=dict(sum((part.notes for part in parts), Counter(listing.notes))),
    )
    lost = account.read - account.kept - account.held_out - sum(account.dropped.values())
    if lost:
        raise JobError(f"{source.name}: the kind '{source.kind}' left out {lost} records without a reason.")
    train, evaluation = (
        build_groups(store, [part.selection(mask) for part, mask in zip(parts, masks, strict=True)], capacity)
        for masks in (kept, held)
    )
    shards = [ShardEntry(part.data, part.ledger, part.origins) for part in listing.parts]
    return SourceEntry(
        source.name, source.kind, source.weight, account, shards, train, evaluation, listing.tables
    )


def _drop_lines(source: JobSource, parts: list[Candidates]) -> list[DropLine]:
    return [
        DropLine(source.name, part.origin(record), drop.reason, drop.detail, drop.invalid)
        for part in parts
        for record, drop in sorted(part.dropped.items())
    ]


def _check_by_kind(workspace: Workspace, source: JobSource, account: Account, drops: list[DropLine]) -> None:
    plugin = workspace.job.kinds[source.kind].plugin
    try:
        plugin.check(plugin.Options.model_validate(source.options), account)
    except JobError as error:
        raise JobError(f"{source.name}: {error}{examples(drops[:1])}") from None


def _check(source: JobSource, account: Account, drops: list[DropLine], complete: bool, by_hash: bool) -> None:
    invalid = [line for line in drops if line.invalid]
    allowed = max(ALWAYS_TOLERATED, source.max_invalid * account.read) if source.max_invalid else 0
    summary = f"{source.name}: {len(invalid):,} of {account.read:,} records are invalid"
    if complete and len(invalid) > allowed:
        raise JobError(
            f"{summary}, more than `max_invalid: {source.max_invalid}` allows. "
            f"Correct them, or raise that share to leave them out.{examples(invalid)}"
        )
    if complete and not account.read:
        raise JobError(f"{source.name} holds no records.")
    unusable = by_hash and source.role == "train" and not account.kept and len(drops) > account.held_out
    if complete and (unusable or not account.kept + account.held_out):
        which = "every record that is not held out" if account.held_out else "every record"
        raise JobError(f"{source.name}: {which} was dropped.{examples(drops)}")
    if complete and by_hash and source.role == "train" and not account.kept:
        raise JobError(
            f"{source.name}: its {account.held_out} usable records all fall in the held-out split, which "
            "leaves none to train on. Lower `holdout`, or cut large documents up with `split_by`."
        )
    if invalid:
        log.warning("%s and are left out:%s", summary, examples(invalid))
