"""A run's identity, and its folder in the store."""

import json
from dataclasses import dataclass
from typing import Any, NotRequired

from headrace.errors import DamagedFileError
from headrace.manifest import read_manifest
from headrace.models.resolve import Model
from headrace.runs.run_settings import RunSettings, data_settings, run_settings
from headrace.runs.settings_diff import snapshot_settings
from headrace.settings.job import Precision
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, resolve_link, sorted_glob, to_store_path, write_file
from headrace.store.versions import check_format
from headrace.strings.references import conceal, conceal_values
from headrace.strings.urls import scheme
from headrace.workspace import Workspace

FORMAT = 1


class RunDescription(RunSettings):
    """All that is known about a run before it starts."""

    format: int
    job: str
    model: str
    """The base model's folder or hub name."""
    manifest: str
    data: str
    """The digest of the training split, or for a queue the digest of the job's data settings."""
    weights: str
    """The base model's `Model.identity`."""
    base_run: NotRequired[str]
    """If the base model is a run's model in the same store, that run's id, so that `gc` keeps it."""
    reference_run: NotRequired[str]
    """The same for the model that `train.reference` names."""
    job_settings: NotRequired[dict[str, Any]]
    """The result of `snapshot_settings`, for `headrace status`. Release 0.1.0 wrote none."""
    precision: NotRequired[Precision]
    """The precision that the run began with. Release 0.1.0 wrote none."""
    started_from: str | None
    """The id of the run whose model training starts from, or None if it starts from the base model."""


class RunFile(RunDescription):
    """The content of a run's run.json."""

    steps: int | None
    """The steps that a finished run has taken. Until then it is `train.steps`, which may be unset."""


@dataclass(frozen=True)
class Run:
    """One training run, which has a folder under `runs/` in the store.

    The folder's name is the run's id: a digest of the training data, the base weights and `run_settings`. So
    a job that has not changed finds its run again, and resumes or reuses it.
    """

    folder: StorePath
    description: RunDescription
    sequence_number: int = 0
    """For a queue, which of its runs this is, from 1. Otherwise 0.

    A queue gives new records each time, so equal settings do not mean the same run. The number ends the id.
    """

    @classmethod
    def for_job(
        cls,
        workspace: Workspace,
        manifest: StorePath,
        base: Model,
        sequence_number: int | None,
    ) -> "Run":
        """Return the run that trains `base` on `manifest` with the job's settings. Nothing is written.

        For a queue, pass the `sequence_number` of an unfinished run, or None for the next new run.
        It starts from `base`: `headrace.runs.identify` finds the run for `start_from: current`.
        """
        job = workspace.job
        runs_folder = workspace.store.root / "runs"
        if job.leased_source:
            data = digest_value(data_settings(workspace))
        else:
            data = read_manifest(manifest)[1].content_digest("train")
        settings = run_settings(job)
        identity: dict[str, object] = {"data": data, "weights": base.identity, **settings}
        if job.training.start_from == "current":  # each job has its own current model
            identity["job"] = job.name
        run_id = digest_value(identity)[:16]

        description: RunDescription = {
            "format": FORMAT,
            "job": job.name,
            "model": conceal(base.name),
            "manifest": manifest.stem,
            "data": data,
            "weights": base.identity,
            **conceal_values(settings),  # type: ignore[typeddict-item]  # `keep_precision` adds `precision`
            "job_settings": snapshot_settings(workspace),
            "started_from": None,
        }
        if base_run := _find_run_of(base, runs_folder):
            description["base_run"] = base_run
        if reference_run := job.reference_model and _find_run_of(job.reference_model, runs_folder):
            description["reference_run"] = reference_run
        if not job.leased_source:
            return cls(runs_folder / run_id, description)
        models = runs_folder.glob(f"{run_id}-*/model")
        finished_numbers = (int(model.parent.name.rpartition("-")[2]) for model in models)
        sequence_number = sequence_number or 1 + max(finished_numbers, default=0)
        return cls(runs_folder / f"{run_id}-{sequence_number}", description, sequence_number)

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def model(self) -> StorePath:
        """The folder of the trained model. The run has finished once it exists."""
        return self.folder / "model"

    def find_previous(self) -> "Run | None":
        """Return the finished run before this one on the same queue. It gets this run's description."""
        number = self.sequence_number - 1
        folder = self.folder.with_name(f"{self.folder.name.rpartition('-')[0]}-{number}")
        return Run(folder, self.description, number) if (folder / "model").exists() else None

    def find_abandoned(self) -> list[StorePath]:
        """Return the folders of the other unfinished runs that a job of this name began on a queue."""
        folders = (path.parent for path in self.folder.parent.glob("*-*/run.json"))
        return [
            folder
            for folder in folders
            if folder != self.folder
            and not (folder / "model").exists()
            and read_job_name(folder) == self.description["job"]
        ]

    def has_checkpoint(self) -> bool:
        return any(path.exists() for path in self.folder.glob("checkpoints/step-*"))

    def write_run_file(self, steps: int | None) -> None:
        """Write run.json: before training with the planned steps, and after it with those taken."""
        run_file: RunFile = {**self.description, "steps": steps}
        write_file(self.folder / "run.json", json.dumps(run_file, indent=2).encode(), durable=True)

    def read_steps(self) -> int:
        """Return the number of steps that the run took. It must have finished."""
        run_file = read_run_file(self.folder)
        assert run_file is not None, f"{self.folder} has a model, but no run.json"
        assert run_file["steps"] is not None
        return run_file["steps"]


def _find_run_of(model: Model, runs_folder: StorePath) -> str | None:
    """Return the run of this store that has trained a model, if any."""
    folder = resolve_link(to_store_path(model.name)) if scheme(model.name) else model.folder
    return folder.parent.name if folder.parent.parent == runs_folder else None


def list_run_folders(store: Store) -> list[StorePath]:
    """Return the folder of every run that any job has begun, sorted."""
    return [path.parent for path in sorted_glob(store.root, "runs/*/run.json")]


def list_job_run_folders(workspace: Workspace) -> list[StorePath]:
    """Return the folder of every run that a job of this name has begun, sorted."""
    return [each for each in list_run_folders(workspace.store) if read_job_name(each) == workspace.job.name]


def read_run_file(folder: StorePath) -> RunFile | None:
    """Return the run.json in a run's folder, or None if the run has not begun or has been freed."""
    path = folder / "run.json"
    if not path.exists():
        return None
    try:
        run_file: RunFile = json.loads(path.read_bytes())
        check_format(str(path), run_file.get("format", FORMAT), FORMAT)
    except (ValueError, AttributeError):
        raise DamagedFileError(
            f"{path} is corrupt. Restore it from a copy, or remove its folder. That also removes the run's "
            "model, so if it is current, first make another current with `headrace promote`."
        ) from None
    return run_file


def read_job_name(run_folder: StorePath) -> str | None:
    """Return the name of the job that began a run, in any format version. None if run.json is unreadable."""
    try:
        return str(json.loads((run_folder / "run.json").read_bytes())["job"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None
