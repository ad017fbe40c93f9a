"""Runs: where one lives in the store, and which one a job has left unfinished."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.digests import digest_value
from headrace.models import Model
from headrace.store import check_format, write_file
from headrace.workspace import Workspace

FORMAT = 1


@dataclass(frozen=True)
class Run:
    folder: Path
    description: dict[str, Any]

    @classmethod
    def of(cls, workspace: Workspace, manifest: Path, base: Model) -> "Run":
        identity = {"manifest": manifest.stem, **_settings(workspace, base)}
        folder = workspace.store.root / "runs" / digest_value(identity)[:16]
        return cls(folder, {"format": FORMAT, "job": workspace.job.name, "model": base.name, **identity})

    @property
    def model(self) -> Path:
        """It exists once the run has finished."""
        return self.folder / "model"

    def begin(self, steps: int) -> None:
        record = json.dumps({**self.description, "steps": steps}, indent=2)
        write_file(self.folder / "run.json", record.encode(), durable=True)

    def steps(self) -> int:
        record = json.loads((self.folder / "run.json").read_bytes())
        check_format(str(self.folder / "run.json"), record.get("format"), FORMAT)
        return int(record["steps"])


class Pending:
    """Names the manifest that a job is training on, so that a restart does not move on to newer data."""

    def __init__(self, workspace: Workspace, base: Model) -> None:
        job = workspace.job
        sources = [
            (s.name, s.role, s.weight, s.max_invalid, s.reader.code, s.reader.values, s.kind, s.options)
            for s in job.sources
        ]
        augment = [(each.augmenter.code, each.augmenter.values, each.variants) for each in job.augment]
        kinds = [kind.code for kind in job.kinds.values()]
        data = sources, augment, kinds, workspace.recipes, job.holdout, job.dedup, job.shuffle
        key = digest_value(job.name, str(job.folder), data, _settings(workspace, base))
        self._root = workspace.store.root
        self._file = self._root / "runs" / "pending" / f"{key}.json"

    def manifest(self) -> Path | None:
        try:
            record = json.loads(self._file.read_bytes())
        except FileNotFoundError:
            return None
        check_format(str(self._file), record.get("format"), FORMAT)
        manifest = self._root / "manifests" / f"{record['manifest']}.json"
        return manifest if manifest.exists() else None

    def set(self, manifest: Path) -> None:
        write_file(
            self._file, json.dumps({"format": FORMAT, "manifest": manifest.stem}).encode(), durable=True
        )

    def clear(self) -> None:
        self._file.unlink(missing_ok=True)


def _settings(workspace: Workspace, base: Model) -> dict[str, Any]:
    job = workspace.job
    return {
        "weights": base.identity,
        "seed": job.seed,
        # Defaults are left out, so that a setting which a later release adds does not rename a run.
        "train": job.training.model_dump(mode="json", exclude_defaults=True),
        "objective": [
            job.objective.code,
            job.objective.settings.model_dump(mode="json", exclude_defaults=True),
        ],
    }
