"""Decides what depends on more than one part: duplicates and the split. Then it publishes the manifest.

It reads hashes and lengths, and never rewrites a shard.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace import manifest
from headrace.accounts import Account, DropLine, examples
from headrace.errors import JobError
from headrace.groups import Selection, build_groups
from headrace.job import JobSource
from headrace.manifest import Manifest, ShardEntry, SourceEntry
from headrace.parts import Dropped, Ledger, Listing, Part
from headrace.shards import Shard
from headrace.steps.holdout import held_out
from headrace.store import Store
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

ALWAYS_TOLERATED = 5


@dataclass(frozen=True)
class Prepared:
    manifest: Path
    built: int = 0
    incomplete: int | None = None
    """The first source of which only the leading parts were read."""


class _Records:
    """The fate of each record of one part."""

    def __init__(self, store: Store, part: Part) -> None:
        self.part = part
        self.ledger = store.get_value(part.ledger, Ledger)
        shard = Shard(store, part.data)
        self._record, self._length, self._targets = (
            shard.column(name).copy() for name in ("record", "length", "targets")
        )
        self.alive = np.zeros(len(self.ledger.lines), bool)
        self.alive[self._record] = True

        # A record is kept while any of its samples is. What it lost on the way is noted.
        self.notes = Counter(part.notes)
        self.dropped: dict[int, Dropped] = {}
        for drop in (drop for name in part.drops for drop in store.get_value(name, list[Dropped])):
            if self.alive[drop.record]:
                self.notes[f"variants left out of kept records: {drop.reason}"] += 1
            else:
                self.dropped.setdefault(drop.record, drop)

    def origin(self, record: int) -> str:
        return self.ledger.origin(self.part.origins, record)

    def selection(self, records: NDArray[np.bool_]) -> Selection:
        rows = np.flatnonzero(records[self._record])
        return Selection(self.part.data, rows, self._length[rows], self._targets[rows])


def select(workspace: Workspace, parts: Sequence[str]) -> Prepared:
    job, store = workspace.job, workspace.store
    listings = [workspace.listing(name)[0] for name in parts]
    records = [[_Records(store, part) for part in listing.parts] for listing in listings]
    if job.dedup == "exact":
        # Evaluation sources go first: a record that is on both sides must leave the training side.
        order = sorted(range(len(records)), key=lambda source: job.sources[source].role != "eval")
        _drop_duplicates([part for source in order for part in records[source]])

    plugin = job.kinds[job.kind].plugin
    kind = plugin(workspace.recipes[job.kind], plugin.Options(), store)
    entries: list[SourceEntry] = []
    drops: list[DropLine] = []
    for source, listing, source_parts in zip(job.sources, listings, records, strict=True):
        entry = _entry(store, source, listing, source_parts, job.held_out_share(source), kind.capacity)
        entry.tokens, entry.trained_tokens = kind.token_counts(entry)
        lines = _drop_lines(source, source_parts)
        if listing.complete:
            _check_by_kind(workspace, source, entry.account, [line for line, _ in lines])
        by_hash = not any(any(part.ledger.sides) for part in source_parts)
        _check(source, entry.account, lines, listing.complete, by_hash)
        entries.append(entry)
        drops += [line for line, _ in lines]

    contents = Manifest(
        manifest.FORMAT, job.kind, workspace.recipes, kind.capacity, job.shuffle, kind.bucketed, entries
    )
    path = manifest.publish(store, contents, msgspec.json.Encoder().encode_lines(drops))
    built = sum(part.built for listing in listings for part in listing.parts)
    return Prepared(path, built, next((each.source for each in listings if not each.complete), None))


def _drop_duplicates(parts: Sequence[_Records]) -> None:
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
            part.dropped[record] = Dropped(record, "duplicate", detail, False)
            part.alive[record] = False


def _entry(
    store: Store, source: JobSource, listing: Listing, parts: list[_Records], share: float, capacity: int
) -> SourceEntry:
    held = [part.alive & held_out(part.ledger, share) for part in parts]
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


def _drop_lines(source: JobSource, parts: list[_Records]) -> list[tuple[DropLine, bool]]:
    """Each drop in source order, and whether its record is invalid."""
    return [
        (DropLine(source.name, part.origin(record), drop.reason, drop.detail), drop.invalid)
        for part in parts
        for record, drop in sorted(part.dropped.items())
    ]


def _check_by_kind(workspace: Workspace, source: JobSource, account: Account, drops: list[DropLine]) -> None:
    plugin = workspace.job.kinds[source.kind].plugin
    try:
        plugin.check(plugin.Options.model_validate(source.options), account)
    except JobError as error:
        raise JobError(f"{source.name}: {error}{examples(drops[:1])}") from None


def _check(
    source: JobSource, account: Account, drops: list[tuple[DropLine, bool]], complete: bool, by_hash: bool
) -> None:
    invalid = [line for line, is_invalid in drops if is_invalid]
    allowed = max(ALWAYS_TOLERATED, source.max_invalid * account.read) if source.max_invalid else 0
    summary = f"{source.name}: {len(invalid):,} of {account.read:,} records are invalid"
    if complete and len(invalid) > allowed:
        raise JobError(
            f"{summary}, more than `max_invalid: {source.max_invalid}` allows. "
            f"Correct them, or raise that share to leave them out.{examples(invalid)}"
        )
    if complete and not account.read:
        raise JobError(f"{source.name} holds no records.")
    if complete and not account.kept + account.held_out:
        raise JobError(f"{source.name}: every record was dropped.{examples([line for line, _ in drops])}")
    if complete and by_hash and source.role == "train" and not account.kept:
        raise JobError(
            f"{source.name}: its {account.held_out} usable records all fall in the held-out split, which "
            "leaves none to train on. Lower `holdout`, or cut large documents up with `split_by`."
        )
    if invalid:
        log.warning("%s and are left out:%s", summary, examples(invalid))
