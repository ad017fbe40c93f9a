"""The view of a job that a kind gets. `headrace.job.Job` satisfies it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from headrace.models import Model
from headrace.settings.job import Role, Training


class SourceInfo(Protocol):
    """One entry of the job's `sources`."""

    @property
    def role(self) -> Role:
        """Whether the source is trained on or only scored."""

    @property
    def options(self) -> Mapping[str, Any]:
        """The values of the kind's `Options` for this source."""


class JobInfo(Protocol):
    """What `Kind.resolve` and `Exporter.check` may read of a job. From `model` on, built-in plugins only."""

    @property
    def name(self) -> str:
        """The job's `name`, or else its file's."""

    @property
    def folder(self) -> Path:
        """The job file's folder, which relative paths start from."""

    @property
    def seed(self) -> int:
        """The job's `seed`."""

    @property
    def seq_len(self) -> int | None:
        """The job's `seq_len`, or None if the kind is to choose."""

    @property
    def base_model(self) -> Model:
        """The job's model, with its configuration and tokenizer on disk."""

    @property
    def model(self) -> str:
        """The job's `model`, as written."""

    @property
    def training(self) -> Training:
        """The keys under `train` that decide the result."""

    @property
    def sources(self) -> Sequence[SourceInfo]:
        """The sources that are trained on or scored."""

    @property
    def kind(self) -> str:
        """The job's `kind`."""

    @property
    def origin(self) -> str | None:
        """For a copy that a deployment has carried here, the folder that it was made from."""
