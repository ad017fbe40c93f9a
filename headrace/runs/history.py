"""A job's history in the store: its last preparation, its finished runs, and which model is current."""

import re
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct

from headrace.errors import JobError
from headrace.scores import RunMetrics
from headrace.shards.parts import ListingRef
from headrace.store import Store
from headrace.store.hashing import digest
from headrace.store.paths import StorePath, resolve_link, to_store_path, write_file, write_link
from headrace.store.versions import Versioned, read_versioned
from headrace.workspace import Workspace

PromotionCause = Literal["run", "hand", "going back"]
"""What moved the `current` link: the pipeline, `headrace promote` with a run, or without one (a rollback)."""


class GateResult(Struct):
    """The gate's comparison of a candidate model with the incumbent. `str` gives it as a phrase."""

    metric: str
    against: str
    """The incumbent, in words."""
    candidate: float | None
    incumbent: float | None
    gain: float | None
    """The difference of the two scores, signed so that a positive gain means the candidate is better."""
    interval: tuple[float, float] | None
    """The 95% confidence interval of `gain`."""
    margin: float
    has_passed: bool = msgspec.field(name="passed")
    obstacle: str | None = None
    """Why the models could not be compared. If it is set, the scores, gain and interval are None."""

    def __str__(self) -> str:
        if self.gain is None or self.interval is None:
            return f"{self.metric} cannot be compared with {self.against}: {self.obstacle}"
        low, high = self.interval
        return (
            f"{self.metric} {self.candidate:.4f} against {self.incumbent:.4f} for {self.against}: "
            f"a gain of {self.gain:+.4f} (95% interval {low:+.4f} to {high:+.4f}), margin {self.margin:g}"
        )


class RunRecord(Versioned):
    """A finished run and the decision on its model. The record stays when `gc` frees the run's folder."""

    run: str
    """The run's id, which is the name of its folder."""
    time: datetime
    """When the decision was made."""
    steps: int
    manifest: str
    settings: dict[str, Any]
    """The result of `snapshot_settings`, and the identity of the base model."""
    metrics: RunMetrics
    gate_digest: str = msgspec.field(name="judged")
    """A digest of the gate's settings and the held-out data. The decision stands until it changes."""
    gate_result: GateResult | None = msgspec.field(name="verdict")
    """None if the job has no gate, or if the model was already current."""
    is_promoted: bool = msgspec.field(name="promoted")
    """Whether the decision was to promote the model. Another may be current by now."""
    is_applied: bool = msgspec.field(name="applied", default=False)
    """Whether the `current` link has been moved for this decision."""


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


class Promotion(Struct):
    """One move of the `current` link."""

    run: str
    time: datetime
    by: PromotionCause


class _PromotionLog(Versioned):
    promotions: list[Promotion]


class History:
    """Reads and writes a job's folder under `jobs/` in the store.

    The folder holds the link `current`, the log `promotions.json`, the last preparation in `prepared.json`,
    and a `RunRecord` for each finished run in `runs/`. The caller must hold `promotion.lock` in that folder
    to promote a run.
    """

    def __init__(self, store: Store, folder: StorePath) -> None:
        self._store = store
        self.folder = folder
        self.link = folder / "current"

    @classmethod
    def for_job(cls, store: Store, job_name: str) -> "History":
        """Return a job's history. A name that is unsafe for a folder is simplified, and gets a hash."""
        folder_name = re.sub(r"[^\w-]+", "-", job_name)[:80]
        if folder_name != job_name:
            folder_name += f"-{digest(job_name.encode())[:6]}"
        return cls(store, store.root / "jobs" / folder_name)

    def model(self, run: str) -> StorePath:
        """Return the folder of a run's model. It is missing if the run is unfinished or has been freed."""
        return self._store.root / "runs" / run / "model"

    @property
    def current(self) -> str | None:
        """The id of the run whose model is current, if there is one."""
        return resolve_link(self.link).parent.name if self.link.exists() else None

    def promote(self, run: str, by: PromotionCause) -> None:
        """Make a run's model current. The link moves atomically: a reader sees the old model or the new."""
        promotions = self.promotions()
        if not promotions or promotions[-1].run != run:
            promotions.append(Promotion(run, datetime.now(UTC), by))
            self._write("promotions.json", _PromotionLog(promotions))
        write_link(self.link, f"../../runs/{run}/model")

    def previous(self) -> str | None:
        """Return the run that a rollback would make current. Each rollback undoes one promotion."""
        stack: list[str] = []
        for promotion in self.promotions():
            stack = stack[:-1] if promotion.by == "going back" else [*stack, promotion.run]
        return stack[-2] if len(stack) >= 2 else None

    def is_overruled(self, run: str) -> bool:
        """Return whether the run has been current, and a person has chosen another model since."""
        promotions = self.promotions()
        later = list(takewhile(lambda promotion: promotion.run != run, reversed(promotions)))
        has_been_current = len(later) < len(promotions)
        return has_been_current and any(promotion.by != "run" for promotion in later)

    def promotions(self) -> list[Promotion]:
        """Return every promotion, oldest first."""
        path = self.folder / "promotions.json"
        return read_versioned(path, _PromotionLog).promotions if path.exists() else []

    def runs(self) -> list[RunRecord]:
        """Return the record of every finished run, oldest first."""
        records = (read_versioned(path, RunRecord) for path in self.folder.glob("runs/*.json"))
        return sorted(records, key=lambda record: record.time)

    def decisions(self) -> set[tuple[str, str]]:
        """Return each finished run's id, with the digest of the gate and the data that it was judged by."""
        return {(record.run, record.gate_digest) for record in self.runs()}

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
            raise JobError(f"No finished run matches '{name}'. List the runs with `headrace status`.")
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
