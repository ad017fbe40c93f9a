"""The `copy` exporter: versions of a model in a folder or an object store, and a pointer to the latest."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, ClassVar

import msgspec
from pydantic import Field

from headrace.errors import JobError
from headrace.plugin import Release
from headrace.plugin.job_info import JobInfo
from headrace.plugins.exporters.publishing import PublishingExporter, PublishSettings
from headrace.store.hashing import digest_value, sha256_file
from headrace.store.local import fsync
from headrace.store.paths import StorePath, copy_file, remove_folder, to_store_path, write_file
from headrace.store.versions import Versioned, read_versioned
from headrace.strings.urls import scheme

POINTER_FILE = "current.json"

_FolderName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w-]*$")]
"""Such folders get deleted, so a name must not lead anywhere else."""


class CopySettings(PublishSettings):
    """The keys of a `copy` export."""

    path: Annotated[str, Field(min_length=1)]
    """The folder or object store to copy to. It gets a folder for each version, and `current.json`."""
    keep: Annotated[int, Field(ge=2)] = 3
    """How many versions to keep there, the current one included."""


class _FileEntry(msgspec.Struct):
    size: int
    sha256: str


class _Pointer(Versioned):
    """The content of current.json."""

    job: str
    what: str
    run: str
    time: datetime
    path: _FolderName
    """The version's folder, relative to this file."""
    files: dict[str, _FileEntry]
    previous: list[_FolderName]
    """The folders of the earlier versions that are kept, newest first."""


class Copy(PublishingExporter):
    """Copies the model to a folder or an object store, with a pointer file that clients can poll.

    A version's folder is named by its content, and the pointer is written last.
    """

    Settings: ClassVar[type[CopySettings]] = CopySettings

    def check(self, job: JobInfo) -> None:
        super().check(job)
        path = self.settings.path
        if job.origin and not (scheme(path) or Path(path).expanduser().is_absolute()):
            raise JobError(
                f"this worker has only a copy of the job's folder, so {path} must be absolute or a URL."
            )
        self._find_root(job.folder)  # what is there now may change, and must not cost the night

    def export(self, release: Release) -> str:
        root = self._find_root(release.folder)
        if isinstance(root, Path) and (blocker := next(filter(Path.is_file, (root, *root.parents)), None)):
            raise JobError(f"{blocker} is a file, so it cannot hold the copy.")
        old = self._read_pointer(root, release.job)
        files = self.list_files(release)
        entries = {name: _describe_file(file) for name, file in files.items()}
        version = f"{release.run}-{digest_value(entries)[:8]}"
        for name, file in files.items():
            _copy_unless_present(file, entries[name], root / version / name)

        earlier = [name for name in ([old.path, *old.previous] if old else []) if name != version]
        kept, dropped = earlier[: self.settings.keep - 1], earlier[self.settings.keep - 1 :]
        pointer = _Pointer(release.job, self.settings.what, release.run, release.time, version, entries, kept)
        write_file(root / POINTER_FILE, msgspec.json.format(msgspec.json.encode(pointer)), durable=True)
        for name in dropped:
            with suppress(FileNotFoundError):
                remove_folder(root / name)
        return str(root / version)

    def _find_root(self, job_folder: Path) -> StorePath:
        path = self.settings.path
        return to_store_path(path if ":" in path.partition("/")[0] else job_folder / Path(path).expanduser())

    def _read_pointer(self, root: StorePath, job: str) -> _Pointer | None:
        path = root / POINTER_FILE
        if not path.exists():
            return None
        pointer = read_versioned(path, _Pointer, cure="Remove it, or copy to another `path`.")
        if (pointer.job, pointer.what) != (job, self.settings.what):
            raise JobError(
                f"{path} points at the {pointer.what} of the job '{pointer.job}'. Give each copy a `path` of "
                "its own, or remove that file."
            )
        return pointer


def _describe_file(file: Path) -> _FileEntry:
    return _FileEntry(file.stat().st_size, sha256_file(file))


def _copy_unless_present(file: Path, entry: _FileEntry, target: StorePath) -> None:
    """Copy a file, unless an earlier attempt or promotion has. An object is not read back to be sure."""
    if isinstance(target, Path):
        if not (target.exists() and _describe_file(target) == entry):
            copy_file(file, target)
            fsync(target)
    elif target.info().get("size") != entry.size:
        copy_file(file, target)
