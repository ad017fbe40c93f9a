"""Finds the runs that have learnt from some records, and so are to be marked."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from headrace.erasure.owners import iter_runs, list_run_manifests
from headrace.erasure.search import Findings
from headrace.errors import JobError
from headrace.manifest import manifest_path, read_manifest
from headrace.runs.ancestry import iter_lineage
from headrace.runs.history import History
from headrace.runs.seen import find_seen
from headrace.shards.topics import hex_to_keys
from headrace.store import Store


def find_learners(history: History, findings: Findings) -> dict[str, set[str]]:
    """Return the runs of any job that have learnt from the records, or may have, each with its jobs.

    A finished run has if its model has seen them. Where a source's records share their passages, that does
    not tell, and neither does it for an unfinished run. It then counts that a run's data held them.
    """
    store, own = history.store, history.folder.name
    if not (findings.hashes or findings.holders):
        return {}
    keys = hex_to_keys(findings.hashes)
    runs = {run: (jobs, run_file) for run, jobs, run_file in iter_runs(store)}
    shares_passages = has_tables(store, findings.holders)

    def may_have_held(run: str) -> bool:
        if run not in runs:
            return True
        names = list_run_manifests(store, run, runs[run][1])
        is_lost = own in runs[run][0] and not all(manifest_path(store, name).exists() for name in names)
        return is_lost or any(name in findings.holders or name in findings.unsearchable for name in names)

    def has_learnt(run: str) -> bool:
        jobs, run_file = runs[run]
        if not history.model(run).exists():
            start = run_file.get("started_from")
            return may_have_held(run) or (
                start in runs and history.model(str(start)).exists() and has_learnt(str(start))
            )
        seen = find_seen(store, run)
        if np.isin(keys, seen.keys).any() or (seen.unknown and own in jobs):
            return True
        return shares_passages and own in jobs and any(map(may_have_held, iter_lineage(history, run)))

    return {run: jobs for run, (jobs, _) in runs.items() if has_learnt(run)}


def has_tables(store: Store, manifests: Collection[str]) -> bool:
    """Return whether one of the manifests keeps text for a whole source, as retrieval does its passages."""
    with suppress(JobError):
        contents = (read_manifest(manifest_path(store, name))[1] for name in manifests)
        return any(source.tables for each in contents for source in each.sources)
    return True


def find_descendants(store: Store, marked: Collection[str]) -> list[str]:
    """Return the other runs whose base or reference model is a marked one, or descends from one."""
    bases = {
        run: {run_file.get("base_run"), run_file.get("reference_run")}
        for run, _, run_file in iter_runs(store)
    }
    found = set(marked)
    while more := {run for run, own in bases.items() if not found.isdisjoint(own)} - found:
        found |= more
    return sorted(found.difference(marked))
