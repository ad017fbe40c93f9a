"""The `recheck` task: finds out whether the sources still hold the records of an unfinished run."""

import logging

import numpy as np

from headrace.errors import CorruptFileError, HeadraceError
from headrace.orchestration.task import job_name, task
from headrace.runs.records import iter_records, read_identities
from headrace.runs.unfinished import UnfinishedRun
from headrace.shards.parts import ListingRef
from headrace.shards.topics import Keys, concat_keys
from headrace.steps.stage import find_stages
from headrace.store.downloads import record_downloads
from headrace.store.paths import StorePath
from headrace.tasks.download import download
from headrace.tasks.filter import filter as filter_records
from headrace.tasks.parse import join_and_parse
from headrace.tasks.stage import stage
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
        with record_downloads():
            raws = [download(workspace, number) for number in range(len(workspace.job.sources))]
        present = concat_keys([list_present(workspace, raw) for raw in raws])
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


def list_present(workspace: Workspace, raw: ListingRef) -> Keys:
    """Return the identities that a source's raw parts give. It takes only the steps that decide those."""
    records = join_and_parse(workspace, raw)
    if workspace.job.record_filters:
        records = filter_records(workspace, records)
    for which in find_stages(workspace, records, "augment"):
        if which.changes_identities:
            records = stage(workspace, records, which)
    return read_identities(
        workspace.store, (part.record_index for part in workspace.load_listing(records)[0].parts)
    )
