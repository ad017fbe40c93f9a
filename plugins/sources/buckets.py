"""Copies the files at an object store's address to this machine. An unchanged one is not fetched again."""

import glob
import re
from pathlib import Path

from headrace.errors import JobError
from headrace.plugins.sources.streams import File, check_download
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.local import atomic_write, file_lock, touch
from headrace.store.remote.url import Url

SCHEMES = ("s3", "gs", "gcs", "az", "abfs")

_CHANGES = ("size", "ETag", "etag", "md5Hash", "LastModified", "updated", "last_modified")


def copied(address: str, store: Store, limit: int) -> list[File]:
    """The files and folders that an address names, which may have wildcards."""
    fixed, pattern = re.fullmatch(r"([^*?\[]*)(?:/(.*))?", address.rstrip("/")).groups()  # type: ignore[union-attr]
    folder = store.local / "downloads" / digest_value(address)
    top = Url(fixed)
    if single := top.info().get("type") == "file":
        top, found = top.parent, {top.name: top.info()}
    else:
        found = top.files()
    if pattern:
        wanted = re.compile(_expression(pattern))
        found = {name: info for name, info in found.items() if wanted.fullmatch(name)}
    if not found:
        raise JobError(f"There is no file at {address}.")
    if outside := next((name for name in found if {"..", ""} & set(name.split("/"))), None):
        raise JobError(f"{top / outside} is refused: its name points outside the folder.")
    for name, info in found.items():
        check_download(str(top / name), info.get("size") or 0, limit)
    files = folder / "files"
    with file_lock(folder / "lock"):
        touch(folder)
        for old in [path for path in files.rglob("*") if path.is_file()]:
            if old.relative_to(files).as_posix() not in found:
                old.unlink()
        store.map(lambda name: _refresh(top / name, found[name], files / name, folder / "versions"), found)
    if single or pattern:
        return [File(str(top / name), files / name, files) for name in found]
    return [File(str(top), files)]


def _expression(pattern: str) -> str:
    parts = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.split(r"(\*\*/?|[*?]|\[[^\]]+\])", pattern)
    return "".join(
        parts.get(each)
        or (each.replace("[!", "[^") if glob.has_magic(each[:1]) and each[1:] else re.escape(each))
        for each in pieces
    )


def _refresh(url: Url, info: dict[str, object], copy: Path, versions: Path) -> None:
    version, record = (
        digest_value([str(info.get(key)) for key in _CHANGES]),
        versions / digest_value(str(url)),
    )
    if not (copy.exists() and record.exists() and record.read_text() == version):
        record.unlink(missing_ok=True)
        with atomic_write(copy) as draft:
            url.download(draft)
        with atomic_write(record) as draft:
            draft.write_text(version)
