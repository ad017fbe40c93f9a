"""Runs: where one lives in the store, and which one a job has left unfinished."""

import json
import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from headrace.errors import JobError
from headrace.job import Job
from headrace.manifest import manifest_path, read_manifest
from headrace.models.resolve import Model, find_model
from headrace.plugin.registry import PluginRef
from headrace.runs.history import history_of
from headrace.store.hashing import digest_value
from headrace.store.paths import StorePath, resolve_link, to_store_path, write_file
from headrace.store.versions import check_format
from headrace.strings.urls import redact, scheme
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class Run:
    folder: StorePath
    description: dict[str, Any]
    turn: int = 0
    """A queue never has the same records twice, so its runs are told apart by their number, from 1."""

    @classmethod
    def of(cls, workspace: Workspace, manifest: StorePath, base: Model, turn: int | None) -> "Run":
        """`turn` is that of an unfinished run."""
        job, runs = workspace.job, workspace.store.root / "runs"
        data = (
            digest_value(_data(workspace))
            if job.leased_source
            else read_manifest(manifest)[1].content_digest("train")
        )
        identity = {"data": data, "weights": base.identity, **run_settings(job)}
        if job.training.start_from == "current":  # each job has its own
            identity["job"] = job.name
        description = {
            "format": FORMAT,
            "job": job.name,
            "model": base.name,
            "manifest": manifest.stem,
            **identity,
        }
        weights = resolve_link(to_store_path(base.name)) if scheme(base.name) else base.folder
        if weights.parent.parent == runs:
            description["base_run"] = weights.parent.name
        name = digest_value(identity)[:16]
        if not job.leased_source:
            return cls(runs / name, description)
        finished = (int(model.parent.name.rpartition("-")[2]) for model in runs.glob(f"{name}-*/model"))
        turn = turn or 1 + max(finished, default=0)
        return cls(runs / f"{name}-{turn}", description, turn)

    @property
    def previous(self) -> "Run | None":
        """The finished run before this one, on the same queue."""
        folder = self.folder.with_name(f"{self.folder.name.rpartition('-')[0]}-{self.turn - 1}")
        return Run(folder, self.description, self.turn - 1) if (folder / "model").exists() else None

    @property
    def model(self) -> StorePath:
        """It exists once the run has finished."""
        return self.folder / "model"

    def abandoned(self) -> list[StorePath]:
        """The other unfinished runs of a job of this name on a queue."""
        others = (
            path.parent for path in self.folder.parent.glob("*-*/run.json") if path.parent != self.folder
        )
        return [
            each
            for each in others
            if not (each / "model").exists() and _job_of(each) == self.description["job"]
        ]

    def has_checkpoint(self) -> bool:
        return any(each.exists() for each in self.folder.glob("checkpoints/step-*"))

    def record(self, steps: int | None) -> None:
        record = json.dumps({**self.description, "steps": steps}, indent=2)
        write_file(self.folder / "run.json", record.encode(), durable=True)

    def recorded(self) -> dict[str, Any]:
        """Nothing, if it has not begun."""
        path = self.folder / "run.json"
        try:
            record: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError:
            raise JobError(f"{path} is damaged. Restore it from a copy, or remove its folder.") from None
        check_format(str(path), record.get("format", FORMAT), FORMAT)
        return record


class UnfinishedRun:
    """Names the manifest and weights that a job began on, so that a restart does not take newer ones."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = workspace.store.root / "runs" / "pending"

    def manifest(self) -> StorePath | None:
        manifest = manifest_path(self._workspace.store, str(self._record().get("manifest")))
        return manifest if manifest.exists() else None

    def run(self) -> str | None:
        return self._record().get("run")

    def base_model(self) -> Model:
        job, revision = self._workspace.job, self._record().get("revision")
        newest = self._workspace.base_model
        return newest if revision in (None, newest.revision) else find_model(job.model, job.folder, revision)

    def turn(self) -> int | None:
        return self._record().get("turn")

    def set(self, manifest: StorePath, base: Model, run: Run) -> None:
        record = {
            "format": FORMAT,
            "manifest": manifest.stem,
            "revision": base.revision,
            "turn": run.turn,
            "run": run.folder.name,
        }
        write_file(self._file, json.dumps(record).encode(), durable=True)

    def clear(self) -> None:
        self._file.unlink(missing_ok=True)

    def _record(self) -> dict[str, Any]:
        if not (any(self._folder.glob("*.json")) and self._file.exists()):  # the name takes time to work out
            return {}
        record: dict[str, Any] = json.loads(self._file.read_bytes())
        check_format(str(self._file), record.get("format"), FORMAT)
        return record

    @cached_property
    def _file(self) -> StorePath:
        job, base = self._workspace.job, self._workspace.base_model
        weights = base.name if base.revision else base.identity
        return (
            self._folder
            / f"{digest_value(str(job.folder), _data(self._workspace), weights, run_settings(job))}.json"
        )


def starting_run(workspace: Workspace, manifest: StorePath) -> str | None:
    """The run whose model training starts from, or None for the job's own. A run settles that once."""
    if workspace.job.training.start_from == "base":
        return None
    pending = UnfinishedRun(workspace)
    base, current = pending.base_model(), history_of(workspace).current
    if recorded := Run.of(workspace, manifest, base, pending.turn()).recorded():
        return cast(str | None, recorded["started_from"])
    its = Run(history_of(workspace).model(current).parent, {}).recorded() if current else None
    # A new commit of the same hub model is no reason to give up what has been learnt.
    if its and its["weights"] != base.identity and not (base.revision and its["model"] == base.name):
        log.warning(
            "The current model comes from other weights than %s, so this run starts from that.", base.name
        )
        return None
    return current


def last_manifest(workspace: Workspace) -> StorePath:
    """Return the manifest of the job's unfinished run, or else that of its last preparation."""
    if unfinished := UnfinishedRun(workspace).manifest():
        return unfinished
    if (last := history_of(workspace).preparation()) is None:
        raise JobError(f"The job '{workspace.job.name}' has not been prepared in {workspace.store.root}.")
    return manifest_path(workspace.store, last.manifest)


def _job_of(run: StorePath) -> str:
    return str(json.loads((run / "run.json").read_bytes())["job"])


def _data(workspace: Workspace) -> object:
    """Which data the job asks for, whatever that holds now. As in `run_settings`, defaults are left out."""
    job = workspace.job
    sources = [
        (
            s.name,
            redact(s.path),
            s.role,
            s.weight,
            s.kind,
            s.options,
            _chosen(s.reader),
            s.converter and _converter_key(s.converter),
        )
        for s in job.inputs
    ]
    augment = [(_chosen(each.augmenter), each.variants) for each in job.augment]
    kinds = [_chosen(kind) for kind in job.kinds.values()]
    choices = job.holdout, job.dedup, job.decontaminate, job.shuffle
    return job.name, sources, augment, kinds, workspace.recipes, choices


def _converter_key(converter: PluginRef[Any]) -> object:
    """Without settings it is the code alone, so that a run which release 0.1.0 began is still found."""
    code, values = _chosen(converter)
    return (code, values) if values else code


def _chosen(choice: PluginRef[Any]) -> tuple[object, dict[str, Any]]:
    passing = choice.plugin.Settings.passing
    return choice.code, choice.settings.model_dump(mode="json", exclude_defaults=True, exclude=set(passing))


def run_settings(job: Job) -> dict[str, Any]:
    return {
        "seed": job.seed,
        # Defaults are left out, so that a setting which a later release adds does not rename a run.
        "train": job.training.model_dump(mode="json", exclude_defaults=True),
        "objective": _chosen(job.objective),
    }
