"""Which job each manifest and run of a store belongs to. A job is named by its folder under `jobs/`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from headrace.errors import JobError
from headrace.manifest import find_prepared, find_validation, manifest_path
from headrace.runs.history import History
from headrace.runs.journal import Journal
from headrace.runs.run import RunFile, read_run_file
from headrace.store import Store
from headrace.store.paths import sorted_glob


def iter_runs(store: Store) -> Iterator[tuple[str, set[str], RunFile]]:
    """Yield the id of each run that has a folder, the jobs that have begun or judged it, and its run.json."""
    judged = defaultdict(set)
    for record in sorted_glob(store.root, "jobs/*/runs/*.json"):
        judged[record.stem].add(record.parent.parent.name)
    for path in sorted_glob(store.root, "runs/[!.]*/run.json"):
        if run_file := read_run_file(path.parent):
            run = path.parent.name
            yield run, {History.for_job(store, run_file["job"]).folder.name, *judged[run]}, run_file


def list_run_manifests(store: Store, run: str, run_file: RunFile) -> list[str]:
    return [run_file["manifest"], *(entry.manifest for entry in Journal(store.root / "runs" / run).rounds())]


def find_owners(store: Store) -> dict[str, set[str]]:
    """Return the jobs that need each manifest, by its digest. Those that none needs are only a cache."""
    named = [
        (manifest, jobs)
        for run, jobs, run_file in iter_runs(store)
        for manifest in list_run_manifests(store, run, run_file)
    ]
    for folder in sorted_glob(store.root, "jobs/*/"):
        history = History(store, folder)
        named += [(each.manifest, {folder.name}) for each in (*history.runs(), history.preparation()) if each]
    owners: dict[str, set[str]] = defaultdict(set)
    for name, jobs in named:
        path = manifest_path(store, name)
        if path.exists():
            owners[name] |= jobs
            with suppress(JobError):  # a damaged one counts as holding the records
                for related in filter(None, [find_prepared(path), find_validation(path)]):
                    owners[related.stem] |= jobs
    return {name: jobs for name, jobs in owners.items() if manifest_path(store, name).exists()}
