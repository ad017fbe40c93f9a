"""Runs: where one lives in the store, and which one a job has left unfinished."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.digests import digest_value
from headrace.job import Job
from headrace.manifest import read_manifest
from headrace.models import Model, find_model
from headrace.store import check_format, write_file
from headrace.urls import redact
from headrace.workspace import Workspace

FORMAT = 1


@dataclass(frozen=True)
class Run:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def of(cls, workspace: Workspace, manifest: Path, base: Model) -> "Run":
        data = read_manifest(manifest)[1].content("train")
        identity = {"data": data, "weights": base.identity, **_settings(workspace.job)}
        folder = workspace.store.root / "runs" / digest_value(identity)[:16]
        names = {"job": workspace.job.name, "model": base.name, "manifest": manifest.stem}
        return cls(folder, {"format": FORMAT, **names, **identity})

    @property
    def model(self) -> Path:
        """It exists once the run has finished."""
        return self.folder / "model"

    def has_checkpoint(self) -> bool:
        return any(self.folder.glob("checkpoints/step-*"))

    def begin(self, steps: int) -> None:
        record = json.dumps({**self.description, "steps": steps}, indent=2)
        write_file(self.folder / "run.json", record.encode(), durable=True)

    def steps(self) -> int:
        record = json.loads((self.folder / "run.json").read_bytes())
        check_format(str(self.folder / "run.json"), record.get("format"), FORMAT)
        return int(record["steps"])


class Pending:
    """Names the manifest and weights that a job began on, so that a restart does not take newer ones."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._folder = workspace.store.root / "runs" / "pending"

    def manifest(self) -> Path | None:
        manifest = self._workspace.store.root / "manifests" / f"{self._record().get('manifest')}.json"
        return manifest if manifest.exists() else None

    def base_model(self) -> Model:
        job, revision = self._workspace.job, self._record().get("revision")
        newest = self._workspace.base_model
        return newest if revision in (None, newest.revision) else find_model(job.model, job.folder, revision)

    def set(self, manifest: Path, base: Model) -> None:
        record = {"format": FORMAT, "manifest": manifest.stem, "revision": base.revision}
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
    def _file(self) -> Path:
        job, base = self._workspace.job, self._workspace.base_model
        sources = [
            (
                s.name,
                redact(s.path),
                s.role,
                s.weight,
                s.max_invalid,
                s.reader.code,
                s.reader.values,
                s.kind,
                s.options,
            )
            for s in job.sources
        ]
        augment = [(each.augmenter.code, each.augmenter.values, each.variants) for each in job.augment]
        kinds = [(kind.code, kind.values) for kind in job.kinds.values()]
        data = sources, augment, kinds, self._workspace.recipes, job.holdout, job.dedup, job.shuffle
        weights = base.name if base.revision else base.identity
        return self._folder / f"{digest_value(job.name, str(job.folder), data, weights, _settings(job))}.json"


def _settings(job: Job) -> dict[str, Any]:
    return {
        "seed": job.seed,
        # Defaults are left out, so that a setting which a later release adds does not rename a run.
        "train": job.training.model_dump(mode="json", exclude_defaults=True),
        "objective": [
            job.objective.code,
            job.objective.settings.model_dump(mode="json", exclude_defaults=True),
        ],
    }
