"""The run that a job has begun and not finished, and what a restart must therefore take up again."""

import json
import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NotRequired, TypedDict

import msgspec

from headrace.errors import DamagedFileError, JobError
from headrace.manifest import manifest_path, read_manifest
from headrace.models.resolve import Model
from headrace.runs.history import history_of
from headrace.runs.run import FORMAT, Run, RunFile, list_job_run_folders, read_run_file
from headrace.runs.run_settings import data_settings, run_settings
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, sorted_glob, write_file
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
    withdrawn: NotRequired[str]
    """Why the run must not be promoted, if its records have been removed since it began."""


class UnfinishedRun:
    """The marker that pins a job to the manifest and base model of a run that it has begun.

    Without it, a restart would take newer data or a newer hub commit, and so start another run. The marker is
    found by the job's folder and settings, so a job whose settings have changed does not see it.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = workspace.store.root / "runs" / "pending"

    def manifest(self) -> StorePath | None:
        """Return the unfinished run's manifest, or None if there is no such run or its manifest is lost."""
        marker = self._read()
        if marker is None:
            return None
        manifest = manifest_path(self._workspace.store, marker["manifest"])
        if not manifest.exists():
            return None
        try:
            read_manifest(manifest)
        except DamagedFileError:
            log.warning(
                "%s is damaged. The unfinished run continues only if its data is unchanged.", manifest
            )
            self.clear()
            return None
        return manifest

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
        return newest if revision in (None, newest.revision) else job.find_model(job.model, revision)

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
        if self.run_id() == run.id and (reason := self.withdrawn()):
            marker["withdrawn"] = reason
        self._write(marker)

    def withdrawn(self) -> str | None:
        """Return why the unfinished run must not be promoted, or None if it may be."""
        marker = self._read()
        return marker.get("withdrawn") if marker else None

    def set_withdrawn(self, reason: str | None) -> None:
        """Leave the reason for whichever machine finishes the run, since that one may lack the sources."""
        if marker := self._read():
            marker.pop("withdrawn", None)
            self._write(marker | {"withdrawn": reason} if reason else marker)

    def clear(self) -> None:
        """Remove the marker, so that the job may move on to newer data."""
        self._path.unlink(missing_ok=True)

    def _write(self, marker: UnfinishedRunFile) -> None:
        write_file(self._path, json.dumps(marker).encode(), durable=True)

    def _read(self) -> UnfinishedRunFile | None:
        # The folder is checked first, because working out `_path` resolves the model and the recipes.
        return _read_marker(self._path) if any(self._folder.glob("*.json")) else None

    @cached_property
    def _path(self) -> StorePath:
        job, base = self._workspace.job, self._workspace.base_model
        # A hub model counts by its name, so that the marker is still found after a new commit.
        model_key = base.name if base.revision else base.identity
        key = digest_value(
            job.origin or str(job.folder), data_settings(self._workspace), model_key, run_settings(job)
        )
        return self._folder / f"{key}.json"


def find_unfinished_runs(workspace: Workspace) -> list[tuple[StorePath, RunFile]]:
    """Return the folder and the run.json of each of the job's unfinished runs, whatever its settings."""
    pending = UnfinishedRun(workspace).run_id()  # it may have a model that is not yet scored
    return [
        (folder, run_file)
        for folder in list_job_run_folders(workspace)
        if (folder.name == pending or not (folder / "model").exists()) and (run_file := read_run_file(folder))
    ]


def iter_markers(store: Store) -> Iterator[tuple[StorePath, UnfinishedRunFile]]:
    """Yield the path and the content of the marker of every job in the store. Damaged ones are removed."""
    for path in sorted_glob(store.root, "runs/pending/*.json"):
        if marker := _read_marker(path):
            yield path, marker


def _read_marker(path: StorePath) -> UnfinishedRunFile | None:
    try:
        values = msgspec.json.decode(path.read_bytes(), type=dict[str, object])
        check_format(str(path), values.get("format", FORMAT), FORMAT)
        return msgspec.convert(values, UnfinishedRunFile)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        log.warning("%s is damaged, and is removed. Its run continues only if its data is unchanged.", path)
        path.unlink(missing_ok=True)
        return None


def find_last_manifest(workspace: Workspace) -> StorePath:
    """Return the manifest of the job's unfinished run, or else that of its last preparation."""
    if manifest := UnfinishedRun(workspace).manifest():
        return manifest
    preparation = history_of(workspace).preparation()
    if preparation is None:
        raise JobError(f"The job '{workspace.job.name}' has not been prepared in {workspace.store.root}.")
    return manifest_path(workspace.store, preparation.manifest)
