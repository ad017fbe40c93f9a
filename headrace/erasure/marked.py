"""Marked models, which have learnt from erased records: which they are, and their removal."""

import json
import logging
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from headrace.erasure.owners import iter_runs, list_run_manifests
from headrace.erasure.search import Findings
from headrace.errors import JobError
from headrace.manifest import manifest_path, read_manifest
from headrace.runs.ancestry import iter_lineage
from headrace.runs.erasures import find_marked
from headrace.runs.history import History
from headrace.runs.seen import find_seen
from headrace.shards.topics import to_keys
from headrace.store import Store
from headrace.store.paths import StorePath, remove_folder, sorted_glob
from headrace.store.remote.folders import forget_cached

log = logging.getLogger(__name__)


def find_learners(history: History, findings: Findings) -> dict[str, set[str]]:
    """Return the runs of any job that have learnt from the records, or may have, each with its jobs.

    A finished run has if its model has seen them. Where a source's records share their passages, that does
    not tell, and neither does it for an unfinished run. It then counts that a run's data held them.
    """
    store, own = history.store, history.folder.name
    if not (findings.hashes or findings.holders):
        return {}
    keys = to_keys(bytes.fromhex("".join(findings.hashes)))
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


def remove_replaced(history: History) -> list[str]:
    """Delete the marked runs that are not current, with what their models have generated. Return their ids.

    One that another job has as its current or its base model stays.
    """
    store = history.store
    runs = {run for run in find_marked(history) if (store.root / "runs" / run).is_dir()} - {history.current}
    if runs:
        runs -= _list_needed_elsewhere(history)
    if not runs:
        return []
    remove_evaluations(store, lambda model, _: any(name in model for name in (*runs, str(history.link))))
    remove_replies(store)
    for run in sorted(runs):
        _remove_run(history.model(run))
        log.info("The run %s had learnt from erased records, and is deleted.", run)
    for link in sorted_glob(history.folder, "exports/*"):
        if isinstance(link, Path) and not link.exists():
            link.unlink()
    return sorted(runs)


def remove_evaluations(store: Store, is_affected: Callable[[str, str], bool]) -> None:
    """Delete the evaluations for whose model and manifest a function is true."""
    for path in sorted_glob(store.root, "evaluations/*/metrics.json"):
        with suppress(FileNotFoundError, ValueError, LookupError):
            evaluation = json.loads(path.read_bytes())
            if is_affected(evaluation["model"], evaluation["manifest"]):
                remove_folder(path.parent)


def remove_replies(store: Store) -> None:
    """Empty the caches of replies and verdicts. Their names are digests, so it is not known whose each is."""
    for path in sorted_glob(store.root, "replies/*/[!.]*"):
        path.unlink(missing_ok=True)


def _list_needed_elsewhere(history: History) -> set[str | None]:
    store, own = history.store, history.folder.name
    others = [History(store, folder) for folder in sorted_glob(store.root, "jobs/*/") if folder.name != own]
    bases = {run_file.get("base_run") for _, jobs, run_file in iter_runs(store) if own not in jobs}
    return bases | {other.current for other in others}


def _remove_run(model: StorePath) -> None:
    """Delete a run's folder in place, so that one whose deletion was cut short is found again."""
    if isinstance(model, Path):
        if model.exists():
            remove_folder(model)
        shutil.rmtree(model.parent)
    else:
        for folder in (model, *model.parent.glob("exports/*"), *model.parent.glob("checkpoints/*")):
            forget_cached(folder)
        remove_folder(model.parent)
