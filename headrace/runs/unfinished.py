"""The run that a job has begun and not finished, and what a restart must therefore take up again."""

import json
import logging
from functools import cached_property
from typing import TypedDict

from headrace.errors import JobError
from headrace.manifest import manifest_path
from headrace.models.resolve import Model, find_model
from headrace.runs.history import history_of
from headrace.runs.run import FORMAT, Run, data_settings, read_run_file, run_settings
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import check_format
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class UnfinishedRunFile(TypedDict):
    """The content of the file in runs/pending that marks a job's unfinished run."""

    format: int
    manifest: str
    revision: str | None
    """The hub commit of the base model."""
    turn: int
    """The run's `Run.sequence_number`."""
    run: str


class UnfinishedRun:
    """The marker that pins a job to the manifest and base model of a run that it has begun.

    Without it, a restart would take newer data or a newer hub commit, and so start another run. The marker is
    found by the job's folder and settings, so a job whose settings have changed does not see it.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = workspace.store.root / "runs" / "pending"

    def manifest(self) -> StorePath | None:
        """Return the unfinished run's manifest, or None if there is no such run or its manifest is gone."""
        marker = self._read()
        if marker is None:
            return None
        manifest = manifest_path(self._workspace.store, marker["manifest"])
        return manifest if manifest.exists() else None

    def run_id(self) -> str | None:
        """Return the unfinished run's id, if there is one."""
        marker = self._read()
        return marker["run"] if marker else None

    def base_model(self) -> Model:
        """Return the job's base model, at the hub commit that the unfinished run began with, if any."""
        job = self._workspace.job
        marker = self._read()
        revision = marker["revision"] if marker else None
        newest = self._workspace.base_model
        return newest if revision in (None, newest.revision) else find_model(job.model, job.folder, revision)

    def sequence_number(self) -> int | None:
        """Return the unfinished run's `Run.sequence_number`, if there is such a run."""
        marker = self._read()
        return marker["turn"] if marker else None

    def set(self, manifest: StorePath, base: Model, run: Run) -> None:
        """Mark `run` as the job's unfinished run."""
        marker: UnfinishedRunFile = {
            "format": FORMAT,
            "manifest": manifest.stem,
            "revision": base.revision,
            "turn": run.sequence_number,
            "run": run.folder.name,
        }
        write_file(self._path, json.dumps(marker).encode(), durable=True)

    def clear(self) -> None:
        """Remove the marker, so that the job may move on to newer data."""
        self._path.unlink(missing_ok=True)

    def _read(self) -> UnfinishedRunFile | None:
        # The folder is checked first, because working out `_path` resolves the model and the recipes.
        if not (any(self._folder.glob("*.json")) and self._path.exists()):
            return None
        marker: UnfinishedRunFile = json.loads(self._path.read_bytes())
        check_format(str(self._path), marker.get("format"), FORMAT)
        return marker

    @cached_property
    def _path(self) -> StorePath:
        job, base = self._workspace.job, self._workspace.base_model
        # A hub model counts by its name, so that the marker is still found after a new commit.
        model_key = base.name if base.revision else base.identity
        key = digest_value(str(job.folder), data_settings(self._workspace), model_key, run_settings(job))
        return self._folder / f"{key}.json"


def find_starting_run(workspace: Workspace, manifest: StorePath) -> str | None:
    """Return the id of the run whose model training starts from, or None to start from the base model.

    With `start_from: current` that is the current run, unless it descends from another base model. A run that
    has begun keeps the choice in its run.json, even if another model has become current since.
    """
    if workspace.job.training.start_from == "base":
        return None
    unfinished = UnfinishedRun(workspace)
    base = unfinished.base_model()
    history = history_of(workspace)
    current = history.current
    run = Run.for_job(workspace, manifest, base, unfinished.sequence_number())
    if run_file := read_run_file(run.folder):
        return run_file["started_from"]
    current_file = read_run_file(history.model(current).parent) if current else None
    if current_file and current_file["weights"] != base.identity:
        # A new commit of the same hub model is no reason to give up what has been learnt.
        is_same_hub_model = base.revision and current_file["model"] == base.name
        if not is_same_hub_model:
            log.warning(
                "The current model comes from other weights than %s, so this run starts from that.", base.name
            )
            return None
    return current


def find_last_manifest(workspace: Workspace) -> StorePath:
    """Return the manifest of the job's unfinished run, or else that of its last preparation."""
    if manifest := UnfinishedRun(workspace).manifest():
        return manifest
    preparation = history_of(workspace).preparation()
    if preparation is None:
        raise JobError(f"The job '{workspace.job.name}' has not been prepared in {workspace.store.root}.")
    return manifest_path(workspace.store, preparation.manifest)
