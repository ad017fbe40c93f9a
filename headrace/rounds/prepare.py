"""Prepares the leased records of one round, with the same steps that prepare a file."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.errors import JobError
from headrace.job.job import JobSource
from headrace.manifest import read_drops, read_manifest
from headrace.parallel.pool import Pool
from headrace.plugin.queue import Lease, Queue
from headrace.runs.journal import Round
from headrace.shards import Shard
from headrace.shards.accounting import MIN_INVALID_ALLOWED, Account, sum_accounts
from headrace.shards.parts import Bundle, RecordIndex, bundle_pieces
from headrace.store.paths import StorePath
from headrace.workspace import Workspace

BuildRound = Callable[[Workspace, Sequence[Bundle]], StorePath]
"""A function that takes the pieces of some parts through the steps, and returns their manifest."""


class RoundPreparer:
    """Turns a lease into a `Round`: builds a manifest of its records, and finds those that failed."""

    def __init__(
        self, workspace: Workspace, source: JobSource, queue: Queue, build_round: BuildRound
    ) -> None:
        job = replace(workspace.job, sources=(source,))
        # The calling thread does all the work, since training needs the cores.
        self._workspace = Workspace(job, workspace.store, Pool(1), workspace.recipes)
        self._source = source
        self._queue = queue
        self._build_round = build_round

    def prepare(self, number: int, lease: Lease) -> Round:
        """Return the round of that number for a lease.

        In a file, a record that raises `JobError` ends the job. In a queue it must not block the others, so
        it is marked as failed. But if a round has more than a few records and all of them fail, the job's
        settings are the likelier cause: the records are then requeued, and `JobError` is raised.
        """
        try:
            entry = self._build(number, lease)
        except JobError:
            refused = self._find_refused(lease)
            accepted = [record_id for record_id in lease.ids if record_id not in refused]
            entry = self._build(number, Lease(lease.token, accepted))
            entry.failed |= refused
            entry.account = sum_accounts(
                [entry.account, Account(len(refused), dropped={"refused": len(refused)})]
            )
        if not entry.ids and len(entry.failed) > MIN_INVALID_ALLOWED and self._source.max_invalid < 1:
            self._queue.requeue(lease)
            raise JobError(
                f"{self._source.name}: none of a round's {len(entry.failed)} records can be converted, so "
                "the job's settings may be wrong, and they are left as they were. `max_invalid: 1` marks "
                f"them as failed. The first: {next(iter(entry.failed.values()))}"
            )
        return entry

    def _find_refused(self, lease: Lease) -> dict[str, str]:
        """Prepare each record alone, and return the reason for each one that raises `JobError`, by id."""
        refused = {}
        for record_id in lease.ids:
            try:
                self._build(0, Lease("", [record_id]))
            except JobError as error:
                refused[record_id] = f"refused: {error}"
        return refused

    def _build(self, number: int, lease: Lease) -> Round:
        """Run the steps on a lease's records. One that is dropped before it reaches a shard has failed."""
        store = self._workspace.store
        bundles = list(bundle_pieces(self._queue.cut(lease.ids)))
        manifest = self._build_round(self._workspace, bundles)
        (source,) = read_manifest(manifest)[1].sources

        # The ids of the records without a row in a shard, by origin. A record that has one was converted,
        # even if `select` then dropped it.
        unconverted = {
            origin.at(offset): record_id
            for origins, _ in bundles
            for origin in origins
            for offset, record_id in enumerate(origin.ids)
        }
        for entry in source.shards:
            record_index = store.get_value(entry.record_index, RecordIndex)
            for record in Shard(store, entry.shard).column("record").tolist():
                unconverted.pop(record_index.origin(entry.origins, record), None)
        failed = {
            unconverted[drop.record]: f"{drop.reason}: {drop.detail}"
            for drop in read_drops(manifest)
            if drop.record in unconverted
        }
        ids = [record_id for record_id in lease.ids if record_id not in failed]
        return Round(number, lease.token, ids, failed, manifest.stem, source.account)
