"""Prepares a lease's records by the job's own steps."""

from collections.abc import Callable
from dataclasses import replace

from headrace.errors import JobError
from headrace.job.job import JobSource
from headrace.manifest import read_drops, read_manifest
from headrace.parallel.pool import Pool
from headrace.plugin.queue import Lease, Queue
from headrace.rounds.journal import Round
from headrace.shards import Shard
from headrace.shards.accounting import MIN_INVALID_ALLOWED, Account, sum_accounts
from headrace.shards.parts import Listing, ListingRef, Part, RecordIndex, bundle_pieces
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

BuildRound = Callable[[Workspace, ListingRef], StorePath]
"""Takes a listing of raw parts through the steps, and returns its manifest."""


class RoundPreparer:
    def __init__(self, workspace: Workspace, source: JobSource, queue: Queue, build: BuildRound) -> None:
        # One thread does this work, since training has the cores.
        job = replace(workspace.job, sources=(source,))
        self._workspace = Workspace(job, workspace.store, Pool(1), workspace.recipes)
        self._source, self._queue, self._build = source, queue, build

    def round(self, number: int, lease: Lease) -> Round:
        try:
            entry = self._round(number, lease)
        except JobError:
            # In a file, a record that the job cannot handle ends it. Here it must not block the others.
            refused = {key: why for key in lease.ids if (why := self._refusal(key))}
            entry = self._round(number, Lease(lease.token, [key for key in lease.ids if key not in refused]))
            entry.failed |= refused
            entry.account = sum_accounts(
                [entry.account, Account(len(refused), dropped={"refused": len(refused)})]
            )
        if not entry.ids and len(entry.failed) > MIN_INVALID_ALLOWED and self._source.max_invalid < 1:
            self._queue.requeue(lease)
            raise JobError(
                f"{self._source.name}: none of a round's {len(entry.failed)} records can be converted, so "
                "the fault may be the job's, and they are left as they were. `max_invalid: 1` marks them as "
                f"failed. The first: {next(iter(entry.failed.values()))}"
            )
        return entry

    def _refusal(self, key: str) -> str | None:
        try:
            self._round(0, Lease("", [key]))
        except JobError as error:
            return f"refused: {error}"
        return None

    def _round(self, number: int, lease: Lease) -> Round:
        store = self._workspace.store
        parts = [
            Part(origins, store.put_value(held))
            for origins, held in bundle_pieces(self._queue.cut(lease.ids))
        ]
        manifest = self._build(self._workspace, self._workspace.save(Listing(0, parts, {}, complete=True)))
        (source,) = read_manifest(manifest)[1].sources

        # A record that reached a shard was converted, even if a filter then passed it over.
        ids = {o.at(n): key for part in parts for o in part.origins for n, key in enumerate(o.ids)}
        for entry in source.shards:
            record_index = store.get_value(entry.record_index, RecordIndex)
            for record in Shard(store, entry.shard).column("record").tolist():
                ids.pop(record_index.origin(entry.origins, record), None)
        drops = read_drops(manifest)
        failed = {ids[drop.record]: f"{drop.reason}: {drop.detail}" for drop in drops if drop.record in ids}
        kept = [key for key in lease.ids if key not in failed]
        return Round(number, lease.token, kept, failed, manifest.stem, source.account)
