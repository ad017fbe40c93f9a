"""The copy of a job's folder that a deployment carries, for the workers that cannot see the original.

It is a zip file in the store, named by its digest. The deployment holds only that name: Prefect limits the
size of parameters, and shows them to everyone.
"""

import io
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from headrace.errors import DamagedFileError, JobError
from headrace.store.hashing import digest
from headrace.store.local import atomic_folder, file_lock
from headrace.store.paths import StorePath, sorted_glob, to_store_path, write_file
from headrace.store.remote.cache import cache_folder
from headrace.store.versions import Versioned, read_versioned

_ORIGIN_FILE = ".headrace-origin.json"


class _Origin(Versioned):
    folder: str


def save_copy(store: StorePath, folder: Path, files: Mapping[str, Path]) -> str:
    """Store these files of a job's folder, given by their relative names, and return the copy's name."""
    contents = {name: path.read_bytes() for name, path in files.items()}
    contents[_ORIGIN_FILE] = msgspec.json.encode(_Origin(str(folder)))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(contents):
            archive.writestr(zipfile.ZipInfo(name), contents[name], zipfile.ZIP_DEFLATED)
    name = digest(buffer.getvalue())
    write_file(_locate(store, name), buffer.getvalue(), durable=True)
    return name


def find_job_file(job: str, store: str | None, copy: str | None) -> str:
    """Return `job` if this machine has that file, and else its path in the named copy, if there is one."""
    if Path(job).exists() or not (store and copy):
        return job
    if not copy.isalnum():
        raise JobError(f"files: '{copy}' is not a name that `headrace deploy` has given.")
    folder = cache_folder() / "jobs" / copy
    with file_lock(cache_folder() / "locks" / "jobs"):
        if not folder.exists():
            path = _locate(to_store_path(store), copy)
            data = path.read_bytes() if path.exists() else b""
            if digest(data) != copy:
                raise DamagedFileError(
                    f"This worker has no {job}, and its copy {path} is missing or damaged. "
                    "Deploy the job again."
                )
            with atomic_folder(folder) as staging:
                zipfile.ZipFile(io.BytesIO(data)).extractall(staging)
    return str(folder / Path(job).name)


def iter_copies(store: StorePath, folder: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Yield the name and the files of each copy that was made of a job's folder."""
    for path in sorted_glob(store, "deployments/*.zip"):
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        if msgspec.json.decode(files.pop(_ORIGIN_FILE), type=_Origin).folder == str(folder):
            yield path.stem, files


def remove_copy(store: StorePath, name: str) -> None:
    """Delete a copy, and what this machine has unpacked of it."""
    shutil.rmtree(cache_folder() / "jobs" / name, ignore_errors=True)
    _locate(store, name).unlink(missing_ok=True)


def read_origin(folder: Path) -> str | None:
    """Return the folder that this one is a copy of, or None if it is an original."""
    path = folder / _ORIGIN_FILE
    return read_versioned(path, _Origin).folder if path.exists() else None


def _locate(store: StorePath, name: str) -> StorePath:
    return store / "deployments" / f"{name}.zip"
