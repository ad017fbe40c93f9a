"""Deletes the marked models that are not current, and what they have generated."""

import json
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from headrace.erasure.owners import iter_runs
from headrace.runs.erasures import find_marked
from headrace.runs.history import History
from headrace.store import Store
from headrace.store.paths import StorePath, remove_folder, sorted_glob
from headrace.store.remote.folders import forget_cached

log = logging.getLogger(__name__)


def remove_replaced(history: History) -> list[str]:
    """Delete the marked runs that are not current, with what their models have generated. Return their ids.

    One that another job shares stays until that job has marked and replaced it too.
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


def _list_needed_elsewhere(history: History) -> set[str]:
    store, own = history.store, history.folder.name
    others = [History(store, folder) for folder in sorted_glob(store.root, "jobs/*/") if folder.name != own]
    released = {other.folder.name: find_marked(other) - {other.current} for other in others}
    return {
        run
        for run, jobs, _ in iter_runs(store)
        if any(run not in released.get(job, ()) for job in jobs - {own})
    }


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
