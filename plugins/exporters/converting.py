"""The base of the exporters that convert a model, check the result in its runtime, and store it."""

import logging
from abc import abstractmethod
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import msgspec

from headrace.errors import CorruptFileError, DamagedFileError, JobError
from headrace.models import Model
from headrace.plugin.exporter import Exported, Exporter, HeldOut, Release
from headrace.plugin.job_info import JobInfo
from headrace.store.hashing import digest_file, digest_value
from headrace.store.paths import StorePath, ensure_local_folder, hold_lock, remove_folder, write_folder
from headrace.store.versions import Versioned, read_versioned

log = logging.getLogger(__name__)

_RECEIPT_FILE = ".conversion.json"


class _Receipt(Versioned):
    agreement: float
    digests: dict[str, str]
    """Of the files that were checked, by name."""


class ConvertingExporter(Exporter):
    """Converts each model once. The folder appears in the store only after it has passed the check."""

    converts = True
    file_name: ClassVar[str]
    """The name of the converted model's main file. Its suffix is also the name of the extra to install."""
    packages: ClassVar[tuple[str, ...]]

    @abstractmethod
    def check_kind(self, kind: str) -> None:
        """Raise `JobError` unless this exporter is for the models of that kind of job."""

    @abstractmethod
    def check_model(self, model: Model) -> None:
        """Raise `JobError` if this model, or one that is trained from it, cannot be converted here."""

    @abstractmethod
    def convert(self, model: Model, held_out: HeldOut, folder: Path) -> None:
        """Write `file_name`, and whatever goes with it, into an empty folder."""

    @abstractmethod
    def measure_agreement(self, model: Model, held_out: HeldOut, folder: Path) -> float:
        """Run the converted model beside the original. Raise `JobError` unless they agree well enough."""

    def check(self, job: JobInfo) -> None:
        self._check(job.kind, job.base_model)

    def export(self, release: Release) -> Exported:
        name = f"{self._format}-{digest_value(self.version, self.settings.model_dump(mode='json'))[:8]}"
        folder = release.conversions / name
        with hold_lock(folder.with_suffix(".lock")):
            receipt = _read_intact_receipt(folder) or self._convert_and_check(release, folder)
        return Exported(str(folder / self.file_name), receipt.agreement, str(folder))

    def _check(self, kind: str, model: Model) -> None:
        self.check_kind(kind)
        if missing := [package for package in self.packages if not find_spec(package)]:
            raise JobError(
                f"{missing[0]} is not installed. Install Headrace with its `{self._format}` extra."
            )
        self.check_model(model)

    @property
    def _format(self) -> str:
        return self.file_name.rpartition(".")[2]

    def _convert_and_check(self, release: Release, folder: StorePath) -> _Receipt:
        model = Model(release.location, release.model, None)
        held_out = release.load_held_out()
        self._check(held_out.manifest.kind, model)
        with write_folder(folder) as staging:
            log.info("Converting the model to %s.", self._format.upper())
            self.convert(model, held_out, staging)
            agreement = self.measure_agreement(model, held_out, staging)
            receipt = _Receipt(agreement, {path.name: digest_file(path) for path in staging.iterdir()})
            (staging / _RECEIPT_FILE).write_bytes(msgspec.json.encode(receipt))
        return receipt


def _read_intact_receipt(folder: StorePath) -> _Receipt | None:
    """Return the receipt of an earlier conversion. One whose files have changed since is removed."""
    if not folder.exists():
        return None
    with suppress(FileNotFoundError, CorruptFileError, DamagedFileError):
        local = ensure_local_folder(folder)
        receipt = read_versioned(local / _RECEIPT_FILE, _Receipt)
        if all(digest_file(local / name) == digest for name, digest in receipt.digests.items()):
            return receipt
    log.warning("%s is damaged, so the model is converted again.", folder)
    remove_folder(folder)
    return None
