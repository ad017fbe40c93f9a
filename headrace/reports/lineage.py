"""Works out again which samples each step of a run had. Nothing is logged for this: the plan is pure."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.errors import JobError
from headrace.manifest import Manifest, manifest_named, read_manifest
from headrace.plans.factory import plan_of
from headrace.plans.plan import Order, Plan
from headrace.rounds.journal import Journal
from headrace.runs.metrics import logged
from headrace.runs.run import Run
from headrace.settings.job import Training
from headrace.store import Store
from headrace.store.paths import Place


@dataclass(frozen=True)
class Stretch:
    """The steps that came from one manifest: all of a run's, or a round's."""

    path: Place
    manifest: Manifest
    plan: Plan | None
    """None where nothing was kept."""
    before: int
    steps: int


def stretches(store: Store, run: str) -> Iterator[Stretch]:
    """Of an unfinished run, the steps that it has taken."""
    folder = store.root / "runs" / run
    recorded = Run(folder, {}).recorded()
    if not recorded:
        raise JobError(f"The run {run} has been freed by `headrace gc`.")
    training, seed = Training.model_validate(recorded["train"]), recorded["seed"]
    finished = (folder / "model").exists()
    taken = recorded["steps"] if finished else max((line["step"] for line in logged(folder)), default=0)
    rounds, before = Journal(folder).rounds(), 0
    if not rounds:
        yield planned(manifest_named(store, recorded["manifest"]), training, seed, taken)
    for entry in rounds:
        if entry.status != "discarded":
            once = training.model_copy(update={"steps": None, "epochs": 1})
            stretch = planned(
                manifest_named(store, entry.manifest), once, entry.seed(seed), taken - before, before
            )
            before += stretch.steps
            yield stretch


def planned(path: Place, training: Training, seed: int, most: int | None = None, before: int = 0) -> Stretch:
    store, manifest = read_manifest(path)
    if not manifest.groups("train"):
        return Stretch(path, manifest, None, before, 0)
    plan = plan_of(
        store, manifest, Order("train", training.rows_per_step, seed, manifest.shuffle, training.passes)
    )
    steps = training.steps or plan.length or 0
    return Stretch(path, manifest, plan, before, steps if most is None else min(steps, most))
