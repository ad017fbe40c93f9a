"""The receipts of a job's erasures: which records are blocked, and which models are marked."""

from datetime import datetime

import msgspec

from headrace.errors import JobError
from headrace.runs.history import History
from headrace.store import Store
from headrace.store.paths import StorePath, sorted_glob, write_file
from headrace.store.versions import Versioned, read_versioned

_CURE = "Restore it from a copy. Without it, a stale export would bring the erased records back."


class Erasure(Versioned):
    """One use of `headrace erase --yes`. It holds no text of the records, and no file's name."""

    id: str
    time: datetime
    records: int
    blocked: list[str]
    """The hashes of the records, each as it was written and as it was parsed."""
    runs: list[str]
    """The *marked* runs, whose models have learnt from the records, or descend from one that has."""
    manifests: list[str]
    """Those that held the records."""
    descendants: list[str]
    """The runs of other jobs whose base or reference model is a marked one. They are marked too."""
    places: str
    """A digest of the values of `--record`, or empty. It tells a repeated command from a new one."""
    completed: datetime | None = None
    """When the store was rid of the records' text. Marked models go later, once they are replaced."""


def read_erasures(history: History) -> list[Erasure]:
    """Return the job's erasures, oldest first."""
    paths = sorted_glob(history.folder, "erasures/[!.]*.json")
    return sorted((read_versioned(path, Erasure, cure=_CURE) for path in paths), key=lambda each: each.time)


def save_erasure(history: History, erasure: Erasure) -> None:
    write_file(receipt_path(history, erasure), msgspec.json.encode(erasure), durable=True)


def receipt_path(history: History, erasure: Erasure) -> StorePath:
    return history.folder / "erasures" / f"{erasure.id}.json"


def find_marked(history: History) -> set[str]:
    """Return the runs that this job must not use. Another job may share one, and keep it until it erases."""
    own = {run for erasure in read_erasures(history) for run in erasure.runs}
    return own | {run for erasure in _read_all(history.store) for run in erasure.descendants}


def check_is_clean(store: Store, run: str | None, key: str) -> None:
    """Raise `JobError` if the model that a job's key names is that of a run which any job has marked."""
    if run and any(run in (*each.runs, *each.descendants) for each in _read_all(store)):
        raise JobError(
            f"{key}: it is that of the run {run}, which has learnt from erased records. Run its job to "
            "replace it, or name another."
        )


def _read_all(store: Store) -> list[Erasure]:
    paths = sorted_glob(store.root, "jobs/*/erasures/[!.]*.json")
    return [read_versioned(path, Erasure, cure=_CURE) for path in paths]


def is_erased(history: History, manifest: StorePath, run: str | None = None) -> bool:
    """Return whether the run is marked, or an erasure that was cut short has still to remove the manifest."""
    pending = (erasure for erasure in read_erasures(history) if not erasure.completed)
    return run in find_marked(history) or any(manifest.stem in erasure.manifests for erasure in pending)
