"""Turns a checkpoint, which holds only the trained tensors, into a model that loads like any other."""

import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from headrace.errors import JobError
from headrace.job.interpolation import reveal
from headrace.manifest import manifest_path
from headrace.models.resolve import find_model
from headrace.runs.run import read_run_file
from headrace.settings.job import Training
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import hold_lock, to_store_path, touch, write_folder
from headrace.strings.urls import scheme
from headrace.workspace import Workspace


def is_checkpoint(name: str) -> bool:
    """Return whether the name of a model is that of a checkpoint's folder."""
    return PurePosixPath(name if scheme(name) else os.path.abspath(name)).match("runs/*/checkpoints/step-*")


def export_checkpoint(workspace: Workspace, name: str) -> Path:
    """Return a folder with the model that a checkpoint stands for. It is a leftover to `headrace gc`."""
    from headrace.training.builder import RunBuilder  # imports torch
    from headrace.training.checkpoints import read_intact_state, read_weights, replace_trainable

    job, checkpoint = workspace.job, to_store_path(name)
    run_folder = checkpoint.parent.parent
    run_file = read_run_file(run_folder)
    if run_file is None or not checkpoint.exists():
        others = ", ".join(sorted(path.name for path in checkpoint.parent.glob("step-*"))) or "none"
        raise JobError(f"There is no checkpoint {name}. The run has: {others}.")
    try:
        state = read_intact_state(checkpoint)
    except ValueError as error:
        raise JobError(f"The checkpoint {name} is corrupt: {error}.") from None
    folder = workspace.store.scratch / f"checkpoint-{digest_value(run_file['weights'], state['digests'])}"
    touch(folder)
    with hold_lock(folder.with_suffix(".lock")):
        if folder.exists():
            return folder
        training = Training.model_validate(reveal(run_file["train"]))
        if start := run_file["started_from"]:
            base = find_model(str(run_folder.with_name(start) / "model"), job.folder)
            training = training.model_copy(update={"init": "pretrained"})
        else:
            base = find_model(reveal(run_file["model"]), job.folder)
            base = find_model(base.name, job.folder, run_file["weights"]) if base.revision else base
            if base.identity != run_file["weights"]:
                raise JobError(
                    f"{base.name} is no longer the model that the run {run_folder.name} began with."
                )
        if digest_value(run_file["objective"][0]) != digest_value(job.objective.code):
            raise JobError(f"The run {run_folder.name} has another objective than {job.file}.")
        # The run's own settings decide the model's shape, whatever the job says today.
        objective = replace(job.objective, values=reveal(run_file["objective"][1]))
        as_trained = Workspace(
            replace(job, objective=objective, seed=run_file["seed"]), workspace.store, workspace.pool
        )
        manifest = manifest_path(Store.at(run_folder.parent.parent), run_file["manifest"])
        training = training.model_copy(update={"precision": run_file.get("precision", "fp32")})
        learner = RunBuilder(as_trained, manifest, base, training, "save").learner
        replace_trainable(learner.module, read_weights(checkpoint))
        with write_folder(folder) as staging:
            learner.save(staging)
    return folder
