"""What a job has done: its last preparation, its finished runs, and which model is current."""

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


class GateResult(Struct):
    metric: str
    against: str
    candidate: float | None
    incumbent: float | None
    gain: float | None
    """Above 0 is better, whichever way the metric runs."""
    interval: tuple[float, float] | None
    margin: float
    passed: bool
    obstacle: str | None = None
    """Why there are no figures."""

    def __str__(self) -> str:
        if self.gain is None or self.interval is None:
            return f"{self.metric} cannot be compared with {self.against}: {self.obstacle}"
        low, high = self.interval
        return (
            f"{self.metric} {self.candidate:.4f} against {self.incumbent:.4f} for {self.against}: "
            f"a gain of {self.gain:+.4f} (95% interval {low:+.4f} to {high:+.4f}), margin {self.margin:g}"
        )


class RunRecord(Versioned):
    run: str
    time: datetime
    steps: int
    manifest: str
    settings: dict[str, Any]
    metrics: RunMetrics
    judged: str
    """A digest of the gate and the held-out data. A run is judged once for each."""
    verdict: GateResult | None
    promoted: bool
    applied: bool = False


class Preparation(Versioned):
    manifest: str
    began: float
    """As the store's file system tells the time."""
    settings: dict[str, Any]
    listings: dict[str, ListingRef]
    """By source, its parts as they were read."""
    objects: list[str]
    """What the steps made on the way, which the next preparation reuses."""


class Promotion(Struct):
    run: str
    time: datetime
    by: Literal["run", "hand", "going back"]


class _Promotions(Versioned):
    promotions: list[Promotion]


class History:
    def __init__(self, store: Store, folder: StorePath) -> None:
        self._store, self.folder, self.link = store, folder, folder / "current"

    @classmethod
    def of(cls, store: Store, job: str) -> "History":
        plain = re.sub(r"[^\w-]+", "-", job)[:80]
        return cls(
            store, store.root / "jobs" / (job if plain == job else f"{plain}-{digest(job.encode())[:6]}")
        )

    def model(self, run: str) -> StorePath:
        return self._store.root / "runs" / run / "model"

    @property
    def current(self) -> str | None:
        """The run whose model is current."""
        return resolve_link(self.link).parent.name if self.link.exists() else None

    def promote(self, run: str, by: Literal["run", "hand", "going back"]) -> None:
        """The link moves in one step, so a reader sees the old model or the new one."""
        promotions = self.promotions()
        if not promotions or promotions[-1].run != run:
            self._write("promotions.json", _Promotions([*promotions, Promotion(run, datetime.now(UTC), by)]))
        write_link(self.link, f"../../runs/{run}/model")

    def previous(self) -> str | None:
        """The run that was current before this one. Going back undoes a promotion, so it can be repeated."""
        stack: list[str] = []
        for each in self.promotions():
            stack = stack[:-1] if each.by == "going back" else [*stack, each.run]
        return next(iter(stack[-2:-1]), None)

    def overruled(self, run: str) -> bool:
        """Whether it has been current, and a person has chosen another model since."""
        later = list(takewhile(lambda each: each.run != run, reversed(self.promotions())))
        return len(later) < len(self.promotions()) and any(each.by != "run" for each in later)

    def promotions(self) -> list[Promotion]:
        path = self.folder / "promotions.json"
        return read_versioned(path, _Promotions).promotions if path.exists() else []

    def runs(self) -> list[RunRecord]:
        """The oldest first."""
        return sorted(
            (read_versioned(path, RunRecord) for path in self.folder.glob("runs/*.json")),
            key=lambda r: r.time,
        )

    def decisions(self) -> set[tuple[str, str]]:
        """Return each finished run's id, with the digest of the gate and the data that it was judged by."""
        return {(record.run, record.judged) for record in self.runs()}

    def find(self, name: str) -> str:
        """The finished run that is named by its or its model's folder, or by the start of its id."""
        wanted = name
        if (named := to_store_path(name)).exists():
            wanted = named.name if (named / "run.json").exists() else resolve_link(named).parent.name
        runs = [each.run for each in self.runs()]
        found = [wanted] if wanted in runs else [run for run in runs if run.startswith(wanted)]
        if len(found) != 1:
            raise JobError(f"'{name}' names {len(found)} runs. `headrace status` lists them.")
        return found[0]

    def record(self, run: RunRecord) -> None:
        self._write(f"runs/{run.run}.json", run)

    def preparation(self) -> Preparation | None:
        try:
            return read_versioned(self.folder / "prepared.json", Preparation)
        except (FileNotFoundError, JobError):  # it is only a record of caches, so it is not made durable
            return None

    def record_preparation(self, preparation: Preparation) -> None:
        write_file(self.folder / "prepared.json", msgspec.json.encode(preparation))

    def _write(self, name: str, value: Versioned) -> None:
        write_file(self.folder / name, msgspec.json.encode(value), durable=True)


def history_of(workspace: Workspace) -> History:
    """Return the history of the workspace's job in its store."""
    return History.of(workspace.store, workspace.job.name)
