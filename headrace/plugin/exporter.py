"""The contract of an exporter, which delivers a job's current model to where it is served."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from headrace.manifest import Manifest
from headrace.plugin.base import InlinePlugin
from headrace.plugin.job_info import JobInfo
from headrace.settings.job import Training
from headrace.store import Store
from headrace.store.paths import StorePath


class Exported(NamedTuple):
    """What an export has produced. Only `path` is stable."""

    path: str
    """Where it is, as a path or a URL without secrets."""
    agreement: float | None = None
    """For a converted model, how well it agrees with the gated one, up to 1."""
    folder: str | None = None
    """For a converted model, its folder in the store."""


class HeldOutPrompt(NamedTuple):
    """A held-out prompt, as training tokenized it and as a client would send it."""

    ids: list[int]
    request: dict[str, Any]
    """The keys of a chat completion request."""


@dataclass(frozen=True)
class HeldOut:
    """The data and settings with which to check a converted model."""

    store: Store
    manifest: Manifest
    prompts: Sequence[HeldOutPrompt]
    """Empty for a kind without prompts."""
    training: Training
    """With the precision that the gate has scored in."""
    device: str


@dataclass(frozen=True)
class Release:
    """A job's current model, as an exporter is given it. The last three members may change."""

    job: str
    """The job's name."""
    folder: Path
    """The job file's folder, which relative paths start from."""
    run: str
    """The id of the run that trained the model."""
    model: Path
    """A local folder with the model. Do not change it."""
    location: str
    """The model's folder or URL in the store."""
    time: datetime
    """When it became current. A rollback gives an earlier model a new time."""
    metrics: Mapping[str, float]
    """Its held-out scores."""
    exports: Mapping[str, Exported]
    """By name, the entries before this one that have exported this model."""
    is_continued: bool
    """Whether the run started from an earlier run's model."""
    conversions: StorePath
    """The folder in the store for converted copies of this model."""
    load_held_out: Callable[[], HeldOut]


class Exporter(InlinePlugin, ABC):
    """Delivers the current model, after a promotion or a rollback, and on `headrace export`.

    A job lists it under `export`, as `NAME`, or as `{use: NAME, key: value}` to set the keys of its
    `Settings`.

        class Announce(Exporter):
            def export(self, release):
                path = release.folder / "serving.txt"
                path.write_text(release.location)
                return str(path)

    A `JobError` fails the export until the next run. Any other exception is retried at once, too.
    """

    def check(self, job: JobInfo) -> None:
        """Raise `JobError` if the job's model could not be exported. It precedes training, and `export`."""

    @abstractmethod
    def export(self, release: Release) -> str | Exported:
        """Deliver the model, and return where it is, without any secret.

        It may be called again for the same model, and after it was killed. A reader must see the last good
        export until the new one is whole.
        """

    # The remaining members are for built-in exporters only, and may change.

    converts: ClassVar[bool] = False
    """Whether it converts the model, and so needs held-out data to check the result."""

    holds_model: ClassVar[bool] = True
    """Whether its result is a place that has the model, which later exporters are told of."""

    def check_order(self, converters: Sequence[str]) -> None:
        """Raise `ValueError` if this needs a converted model that none of these earlier exports gives."""
