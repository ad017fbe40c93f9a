"""Reconstructs which samples each step of a run trained on.

Training logs nothing for this. A plan is a pure function of the manifest and the settings, so it is rebuilt.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.errors import JobError
from headrace.manifest import Manifest, manifest_path, read_manifest
from headrace.plans.factory import create_plan
from headrace.plans.plan import Plan, PlanOptions
from headrace.runs.journal import Journal
from headrace.runs.metrics import read_metrics
from headrace.runs.run import read_run_file
from headrace.settings.job import Training
from headrace.store import Store
from headrace.store.paths import StorePath


@dataclass(frozen=True)
class RunSegment:
    """The consecutive steps that came from one manifest: a whole run, or one round of a run on a queue."""

    manifest_path: StorePath
    manifest: Manifest
    plan: Plan | None
    """None if the manifest has no training samples."""
    steps_before: int
    """The number of steps in the run's earlier segments."""
    steps: int


def iter_segments(store: Store, run: str) -> Iterator[RunSegment]:
    """Yield the segments of the run with this id, in order. An unfinished run counts its logged steps."""
    folder = store.root / "runs" / run
    run_file = read_run_file(folder)
    if not run_file:
        raise JobError(f"The run {run} has been freed by `headrace gc`.")
    if not manifest_path(store, run_file["manifest"]).exists():
        raise JobError(f"The data of the run {run} is no longer in the store, as after `headrace erase`.")
    training = Training.model_validate(run_file["train"])
    seed = run_file["seed"]
    if (folder / "model").exists():
        steps_taken = run_file["steps"] or 0
    else:
        steps_taken = max((line["step"] for line in read_metrics(folder)), default=0)
    rounds = Journal(folder).rounds()
    if not rounds:
        yield plan_segment(manifest_path(store, run_file["manifest"]), training, seed, steps_taken)
        return
    one_epoch = training.model_copy(update={"steps": None, "epochs": 1})
    steps_before = 0
    for entry in rounds:
        if entry.status != "discarded":
            path = manifest_path(store, entry.manifest)
            segment = plan_segment(
                path, one_epoch, entry.seed(seed), steps_taken - steps_before, steps_before
            )
            steps_before += segment.steps
            yield segment


def plan_segment(
    path: StorePath, training: Training, seed: int, max_steps: int | None = None, steps_before: int = 0
) -> RunSegment:
    """Return the segment that training with these settings makes of the manifest at `path`."""
    store, manifest = read_manifest(path)
    if not manifest.groups("train"):
        return RunSegment(path, manifest, None, steps_before, 0)
    options = PlanOptions("train", training.rows_per_step, seed, manifest.shuffle, training.max_epochs)
    plan = create_plan(store, manifest, options)
    steps = training.steps or plan.num_steps or 0
    if max_steps is not None:
        steps = min(steps, max_steps)
    return RunSegment(path, manifest, plan, steps_before, steps)
