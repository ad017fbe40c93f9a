"""Works out again which samples each step of a run had. Nothing is logged for this: the plan is pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.errors import JobError
from headrace.manifest import Manifest, manifest_path, read_manifest
from headrace.plans.factory import create_plan
from headrace.plans.plan import Plan, PlanOptions
from headrace.rounds.journal import Journal
from headrace.runs.metrics import read_metrics
from headrace.runs.run import Run
from headrace.settings.job import Training
from headrace.store import Store
from headrace.store.paths import StorePath


@dataclass(frozen=True)
class RunSegment:
    """The steps that came from one manifest: all of a run's, or a round's."""

    path: StorePath
    manifest: Manifest
    plan: Plan | None
    """None where nothing was kept."""
    before: int
    steps: int


def run_segments(store: Store, run: str) -> Iterator[RunSegment]:
    """Of an unfinished run, the steps that it has taken."""
    folder = store.root / "runs" / run
    recorded = Run(folder, {}).recorded()
    if not recorded:
        raise JobError(f"The run {run} has been freed by `headrace gc`.")
    training, seed = Training.model_validate(recorded["train"]), recorded["seed"]
    finished = (folder / "model").exists()
    taken = recorded["steps"] if finished else max((line["step"] for line in read_metrics(folder)), default=0)
    rounds, before = Journal(folder).rounds(), 0
    if not rounds:
        yield plan_segment(manifest_path(store, recorded["manifest"]), training, seed, taken)
    for entry in rounds:
        if entry.status != "discarded":
            once = training.model_copy(update={"steps": None, "epochs": 1})
            stretch = plan_segment(
                manifest_path(store, entry.manifest), once, entry.seed(seed), taken - before, before
            )
            before += stretch.steps
            yield stretch


def plan_segment(
    path: StorePath, training: Training, seed: int, most: int | None = None, before: int = 0
) -> RunSegment:
    store, manifest = read_manifest(path)
    if not manifest.groups("train"):
        return RunSegment(path, manifest, None, before, 0)
    plan = create_plan(
        store,
        manifest,
        PlanOptions("train", training.rows_per_step, seed, manifest.shuffle, training.max_epochs),
    )
    steps = training.steps or plan.length or 0
    return RunSegment(path, manifest, plan, before, steps if most is None else min(steps, most))
