"""The receipts of a job's erasures: which records are blocked, and which models are marked."""

from datetime import datetime

import msgspec

from headrace.runs.history import History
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


def find_blocked(history: History) -> frozenset[str]:
    return frozenset(key for erasure in read_erasures(history) for key in erasure.blocked)


def find_marked(history: History) -> set[str]:
    return {run for erasure in read_erasures(history) for run in erasure.runs}


def is_erased(history: History, manifest: StorePath, run: str | None = None) -> bool:
    """Return whether the run is marked, or an erasure that was cut short has still to remove the manifest."""
    return any(
        run in erasure.runs or (manifest.stem in erasure.manifests and not erasure.completed)
        for erasure in read_erasures(history)
    )
