"""Local copies of a source's files in an object store. An unchanged file is not downloaded again."""

import re
from itertools import product
from pathlib import Path

from headrace.errors import JobError
from headrace.plugins.sources.streams import File, check_download_size
from headrace.store import Store
from headrace.store.downloads import use_download
from headrace.store.hashing import digest_value
from headrace.store.local import atomic_write, file_lock
from headrace.store.remote.url import Url

SCHEMES = ("s3", "gs", "gcs", "az", "abfs")

# The keys of fsspec's `info` that change when an object does. Each backend has only some of them.
_VERSION_KEYS = ("size", "ETag", "etag", "md5Hash", "LastModified", "updated", "last_modified")
_PREFIX_AND_GLOB = re.compile(r"([^*?\[]*)(?:/(.*))?")
# fsspec accepts `**` only as a whole path component. Elsewhere it stands for either of two valid globs.
_PARTIAL_GLOBSTAR = re.compile(r"((?<=[^/])\*\*/?|\*\*(?=[^/]))")
_GLOBSTAR_EXPANSIONS = {"**": ("*", "*/**/*"), "**/": ("", "*/**/")}


def sync_files(url: str, store: Store, max_bytes: int) -> list[File]:
    """Mirror the file, folder or glob at `url` into the store's local folder, and return the copies.

    A folder is returned as one `File`. Copies of objects that no longer exist are deleted.
    """
    prefix, pattern = _PREFIX_AND_GLOB.fullmatch(url.rstrip("/")).groups()  # type: ignore[union-attr]
    root = Url(prefix)
    is_file = root.info().get("type") == "file"
    if is_file:
        infos = {root.name: root.info()}
        root = root.parent
    else:
        infos = root.list_files()
    if pattern:
        regex = compile_glob(pattern)
        infos = {name: info for name, info in infos.items() if regex.fullmatch(name)}
    if not infos:
        raise JobError(f"There is no file at {url}.")
    if unsafe_name := next((name for name in infos if {"..", ""} & set(name.split("/"))), None):
        raise JobError(f"{root / unsafe_name} is refused: its name points outside the folder.")
    for name, info in infos.items():
        check_download_size(str(root / name), info.get("size") or 0, max_bytes)
    folder = store.local / "downloads" / digest_value(url)
    copies = folder / "files"
    with file_lock(folder / "lock"):
        use_download(folder)
        for copy in [path for path in copies.rglob("*") if path.is_file()]:
            if copy.relative_to(copies).as_posix() not in infos:
                copy.unlink()
        store.map(
            lambda name: _sync_file(root / name, infos[name], copies / name, folder / "versions"), infos
        )
    if is_file or pattern:
        return [File(str(root / name), copies / name, copies) for name in infos]
    return [File(str(root), copies)]


def compile_glob(pattern: str) -> re.Pattern[str]:
    """Return the regular expression for a glob. Only `**` matches across folders, as in `**.jsonl`."""
    from fsspec.utils import glob_translate  # a job with only local files never imports fsspec

    pattern = re.sub(r"\*\*(\*|/\*\*)+", "**", pattern)  # repeats add nothing
    pattern = pattern.replace("[^", "[!")  # fsspec knows only the second form of negation
    parts = _PARTIAL_GLOBSTAR.split(pattern)  # the separators have the odd indices
    options = [_GLOBSTAR_EXPANSIONS[part] if index % 2 else (part,) for index, part in enumerate(parts)]
    globs = ("".join(combination) for combination in product(*options))
    return re.compile("|".join(map(glob_translate, globs)))


def _sync_file(url: Url, info: dict[str, object], copy: Path, versions: Path) -> None:
    """Download an object to `copy`, unless the version recorded in the folder `versions` is current."""
    version = digest_value([str(info.get(key)) for key in _VERSION_KEYS])
    version_file = versions / digest_value(str(url))
    if copy.exists() and version_file.exists() and version_file.read_text() == version:
        return
    version_file.unlink(missing_ok=True)
    with atomic_write(copy) as temporary:
        url.download(temporary)
    with atomic_write(version_file) as temporary:
        temporary.write_text(version)
