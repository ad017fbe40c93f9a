"""The `recheck` task: finds out whether the sources still hold the records of an unfinished run."""

import logging

import numpy as np

from headrace.errors import CorruptFileError, HeadraceError
from headrace.orchestration.task import job_name, task
from headrace.runs.records import iter_records
from headrace.runs.unfinished import UnfinishedRun
from headrace.shards.parts import RecordIndex
from headrace.shards.topics import Keys, concat_keys, to_keys
from headrace.store.paths import StorePath
from headrace.tasks.download import download
from headrace.tasks.parse import parse
from headrace.tasks.qrels import needs_join, qrels
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


@task("recheck", subject=job_name)
def recheck(workspace: Workspace, manifest: StorePath, *, needs_sources: bool) -> None:
    """Mark the job's unfinished run as withdrawn if any of its training records has been removed or changed.

    A source that cannot be read counts as removed, unless this machine need not have the sources. A run on a
    queue is left alone, since it holds leases on its records.
    """
    if workspace.job.leased_source:
        return
    try:
        trained = concat_keys([records.identities for _, records in iter_records(manifest, "train")])
    except CorruptFileError:
        UnfinishedRun(workspace).clear()  # so that the next run builds the data again
        raise
    try:
        present = concat_keys(
            [_read_identities(workspace, number) for number in range(len(workspace.job.sources))]
        )
    except (HeadraceError, OSError) as error:
        if not needs_sources:
            return
        reason: str | None = f"Its sources cannot be read: {error}"
    else:
        removed = int(np.isin(trained, present, invert=True).sum())
        reason = (
            f"{removed:,} of its {len(trained):,} records have been removed or changed." if removed else None
        )
    if reason:
        log.warning("The unfinished run will not be promoted, and `headrace abandon` discards it. %s", reason)
    UnfinishedRun(workspace).set_withdrawn(reason)


def _read_identities(workspace: Workspace, number: int) -> Keys:
    raw = download(workspace, number)
    if needs_join(workspace, raw):
        raw = qrels(workspace, raw)
    parts = workspace.load_listing(parse(workspace, raw))[0].parts
    return concat_keys(
        [to_keys(workspace.store.get_value(part.record_index, RecordIndex).identities) for part in parts]
    )
