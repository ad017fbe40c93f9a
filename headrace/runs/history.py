"""A job's history in the store: its last preparation, its finished runs, and which model is current."""

from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import JobError
from headrace.runs.run_record import RunRecord
from headrace.shards.parts import ListingRef
from headrace.store import Store
from headrace.store.paths import (
    StorePath,
    hold_lock,
    job_folder,
    resolve_link,
    to_store_path,
    write_file,
    write_link,
)
from headrace.store.versions import Versioned, read_versioned
from headrace.workspace import Workspace

PromotionCause = Literal["run", "hand", "going back"]
"""What moved the `current` link: the pipeline, `headrace promote` with a run, or without one (a rollback)."""

_RECORD_CURE = "Restore it from a copy, or remove it, which takes that night out of the history."


class Preparation(Versioned):
    """A job's last complete preparation. `status` compares with it, and `gc` keeps all that it names."""

    manifest: str
    start_time: float = msgspec.field(name="began")
    """By the clock of the store's file system, so that it can be compared with modification times."""
    settings: dict[str, Any]
    """The result of `snapshot_settings`."""
    listings: dict[str, ListingRef]
    """The raw parts of each source, by its name."""
    objects: list[str]
    """The digests of the steps' intermediate results, which the next preparation reuses."""
    downloads: list[str] | None = None
    """The names of the folders in `downloads` and `unpacked` that it read. None in release 0.1.0."""


class Promotion(Struct):
    """One move of the `current` link."""

    run: str
    time: datetime
    by: PromotionCause


class _PromotionLog(Versioned):
    promotions: list[Promotion]


class PinChange(Struct):
    """One use of `headrace promote` with `--pin` or `--unpin`."""

    run: str
    """The run that was current."""
    time: datetime
    is_pinned: bool = msgspec.field(name="pinned")


class _PinLog(Versioned):
    changes: list[PinChange]


class History:
    """Reads and writes a job's folder under `jobs/` in the store.

    The folder holds the link `current`, the logs `promotions.json` and `pins.json`, the last preparation in
    `prepared.json`, and a `RunRecord` for each finished run in `runs/`. The caller must hold `lock_promotion`
    to promote or pin a run.
    """

    def __init__(self, store: Store, folder: StorePath) -> None:
        self.store = store
        self.folder = folder
        self.link = folder / "current"

    @classmethod
    def for_job(cls, store: Store, job_name: str) -> "History":
        return cls(store, job_folder(store.root, job_name))

    def lock_job(self, job_name: str) -> AbstractContextManager[object]:
        """Return the lock that a run of the job holds. It raises `BusyError` if another has it."""
        busy = f"Another run of the job '{job_name}' is at work on this store. Wait for it, or stop it."
        return hold_lock(self.folder / "lock", if_busy=busy)

    def lock_promotion(self) -> AbstractContextManager[object]:
        return hold_lock(self.folder / "promotion.lock")

    def model(self, run: str) -> StorePath:
        """Return the folder of a run's model. It is missing if the run is unfinished or has been freed."""
        return self.store.root / "runs" / run / "model"

    def report(self, run: str) -> StorePath:
        """Return the path of the copy of a run's report that outlasts `gc`."""
        return self.folder / "reports" / f"{run}.html"

    def keep_reports(self) -> None:
        """Copy the reports that have no copy yet, which are those of release 0.1.0."""
        copied = {path.stem for path in self.folder.glob("reports/*.html")}
        for run in {path.stem for path in self.folder.glob("runs/*.json")} - copied:
            with suppress(FileNotFoundError):
                write_file(self.report(run), self.model(run).with_name("report.html").read_bytes())

    @property
    def current(self) -> str | None:
        """The id of the run whose model is current, if there is one."""
        return resolve_link(self.link).parent.name if self.link.exists() else None

    @property
    def lost_current(self) -> str | None:
        """The id of the run that the link leads to, if that run's model has been removed."""
        is_dangling = isinstance(self.link, Path) and self.link.is_symlink() and not self.link.exists()
        return resolve_link(self.link).parent.name if is_dangling else None

    def promote(self, run: str, by: PromotionCause) -> None:
        """Make a run's model current. The link moves atomically: a reader sees the old model or the new."""
        promotions = self.promotions()
        if not promotions or promotions[-1].run != run:
            promotions.append(Promotion(run, datetime.now(UTC), by))
            self._write("promotions.json", _PromotionLog(promotions))
        write_link(self.link, f"../../runs/{run}/model")

    def previous(self) -> str | None:
        """Return the run that a rollback would make current. Each rollback undoes one promotion."""
        stack = self.promoted()
        return stack[-2] if len(stack) >= 2 else None

    def rivals(self, run: str) -> list[str]:
        """Return the earlier runs whose models may be better than that of a promoted run, oldest first."""
        record = self.record(run)
        rivals = record.rivals if record else None
        if rivals is None:
            rivals = []
            for each in self.promoted():  # going back to a model by name also rolls back those after it
                rivals = rivals[: rivals.index(each) + 1] if each in rivals else [*rivals, each]
        return [rival for rival in rivals if rival != run and self.model(rival).exists()]

    def promoted(self) -> list[str]:
        """Return the runs that have been current, oldest first, without those that were rolled back."""
        stack: list[str] = []
        for promotion in self.promotions():
            stack = stack[:-1] if promotion.by == "going back" else [*stack, promotion.run]
        return stack

    @property
    def is_pinned(self) -> bool:
        """Whether only a person may replace the current model."""
        changes = self.pin_changes()
        return bool(changes) and changes[-1].is_pinned

    def set_pin(self, run: str, *, is_pinned: bool) -> None:
        """Pin or unpin the current model, which is that of `run`."""
        if is_pinned != self.is_pinned:
            change = PinChange(run, datetime.now(UTC), is_pinned)
            self._write("pins.json", _PinLog([*self.pin_changes(), change]))

    def pin_changes(self) -> list[PinChange]:
        """Return every pinning and unpinning, oldest first."""
        path = self.folder / "pins.json"
        cure = "Restore it from a copy, or remove it, which unpins the current model."
        return read_versioned(path, _PinLog, cure=cure).changes if path.exists() else []

    def is_overruled(self, run: str) -> bool:
        """Return whether the run has been current, and a person has chosen another model since."""
        promotions = self.promotions()
        later = list(takewhile(lambda promotion: promotion.run != run, reversed(promotions)))
        has_been_current = len(later) < len(promotions)
        return has_been_current and any(promotion.by != "run" for promotion in later)

    def promotions(self) -> list[Promotion]:
        """Return every promotion, oldest first."""
        path = self.folder / "promotions.json"
        cure = (
            "Restore it from a copy, or remove it, which forgets every rollback. "
            "`headrace promote JOB --pin` then keeps a model that you went back to."
        )
        return read_versioned(path, _PromotionLog, cure=cure).promotions if path.exists() else []

    def runs(self) -> list[RunRecord]:
        """Return the record of every finished run, oldest first."""
        records = (
            read_versioned(path, RunRecord, cure=_RECORD_CURE) for path in self.folder.glob("runs/*.json")
        )
        return sorted(records, key=lambda record: record.time)

    def decisions(self) -> set[tuple[str, datetime]]:
        """Return each finished run's id, with the time of the latest decision on it."""
        return {(record.run, record.time) for record in self.runs()}

    def record(self, run: str) -> RunRecord | None:
        """Return the record of a run, or None if this job has not judged it."""
        path = self.folder / "runs" / f"{run}.json"
        return read_versioned(path, RunRecord, cure=_RECORD_CURE) if path.exists() else None

    def find(self, name: str) -> str:
        """Return the id of the one finished run that `name` matches, or raise `JobError`.

        `name` is a prefix of the id, or the path of the run's folder or of its model.
        """
        prefix = name
        path = to_store_path(name)
        if path.exists():
            prefix = path.name if (path / "run.json").exists() else resolve_link(path).parent.name
        runs = [record.run for record in self.runs()]
        matches = [prefix] if prefix in runs else [run for run in runs if run.startswith(prefix)]
        if not matches:
            raise JobError(f"No finished run matches '{name}'. List the runs with `headrace history`.")
        if len(matches) > 1:
            raise JobError(f"'{name}' matches {len(matches)} runs. Give more of the id.")
        return matches[0]

    def save_run(self, record: RunRecord) -> None:
        self._write(f"runs/{record.run}.json", record)

    def preparation(self) -> Preparation | None:
        """Return the job's last preparation, or None if its file is missing or unreadable."""
        try:
            return read_versioned(self.folder / "prepared.json", Preparation)
        except (FileNotFoundError, JobError):
            return None

    def save_preparation(self, preparation: Preparation) -> None:
        """Save the job's last preparation. It only describes caches, so the write is not durable."""
        write_file(self.folder / "prepared.json", msgspec.json.encode(preparation))

    def _write(self, name: str, value: Versioned) -> None:
        write_file(self.folder / name, msgspec.json.encode(value), durable=True)


def history_of(workspace: Workspace) -> History:
    """Return the history of the workspace's job in its store."""
    return History.for_job(workspace.store, workspace.job.name)
