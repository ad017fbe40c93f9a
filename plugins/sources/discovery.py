"""Discovery of the data files that a source's path names: a file, folder, glob, archive or URL."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from headrace.errors import JobError
from headrace.plugin import SourceContext
from headrace.plugins.sources import archives, buckets, splits
from headrace.plugins.sources.formats import FORMATS_BY_SUFFIX
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, open_bytes
from headrace.settings.base import suggest
from headrace.store.hashing import sha256_file
from headrace.strings.file_names import to_readable_name
from headrace.strings.urls import redact, scheme

_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|dataset_infos?)(\.(md|txt|json))?", re.IGNORECASE
)
_DOCUMENTS_HINT = "`use: documents` reads HTML, PDF and Word files"
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


DOCUMENT_FORMATS = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), "markdown"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    ".pdf": "pdf",
    ".docx": "word",
    ".txt": "text",
}


class Wanted(NamedTuple):
    """The files that a source reads."""

    formats: Mapping[str, str]
    """By suffix."""
    is_data: bool
    """Whether they are a dataset's, in which a README or a web page is a mistake, and names tell splits."""


DATA = Wanted(FORMATS_BY_SUFFIX, is_data=True)


def find_files(context: SourceContext, settings: FileSettings, wanted: Wanted = DATA) -> list[File]:
    """Return a source's data files, after downloading and unpacking them and applying `include` and `split`.

    Raise `JobError` if there is none.
    """
    if scheme(context.path) in ("http", "https"):
        matches = [_download(context, settings, wanted)]
    else:
        if scheme(context.path):
            matches = buckets.sync_files(context.path, context.store, settings.max_download_bytes)
        else:
            matches = match_local_path(context)
        if settings.sha256:
            _verify_sha256(matches, settings.sha256)
    files = [file for match in matches for file in expand(match, context, settings, wanted)]
    # `expand` has filtered the files of folders and archives. Those that the path names directly remain.
    direct = set(matches).intersection(files)
    names = [file.name for file in direct if not settings.include or is_data_file(file.name, settings)]
    selected = set(splits.select_split(settings.split, names) if settings.split else names)
    files = [file for file in files if file not in direct or file.name in selected]
    if names and settings.split and not files:
        raise splits.missing_split_error(redact(context.path), settings.split, splits.find_splits(names))
    if wanted.is_data and not settings.split:
        shared = splits.find_shared_folder([file.name for file in files])
        splits.note_mixed_splits([file.name.removeprefix(shared) for file in files], context.notes)
    if not files:
        hint = "`include` matches none" if settings.include else f"it looks for {', '.join(wanted.formats)}"
        hint += f". {_DOCUMENTS_HINT}" * any(_DOCUMENTS_HINT in note for note in context.notes)
        raise JobError(
            f"{redact(context.path)} holds no {'data file' if wanted.is_data else 'document'}: {hint}."
        )
    return files


def match_local_path(context: SourceContext) -> list[File]:
    """Return the files and folders that a local path or glob names, sorted by name, or raise `JobError`."""
    pattern = os.path.expanduser(context.path)
    path = context.folder / pattern
    if path.exists():
        names = [pattern]
    else:
        names = sorted(glob.glob(pattern, root_dir=context.folder, recursive=True))
        if "**" in pattern:  # it also matches the files in each folder, which would be read twice
            names = [name for name in names if not (context.folder / name).is_dir()]
    if not names:
        if glob.has_magic(pattern):
            raise JobError(f"No file matches {path}.")
        siblings = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, siblings)
        raise JobError(f"There is no file or folder {path}.{f' {hint}' if hint.endswith('?') else ''}")
    return [
        File(os.path.normpath(name), context.folder / name, (context.folder / name).parent) for name in names
    ]


def expand(match: File, context: SourceContext, settings: FileSettings, wanted: Wanted = DATA) -> list[File]:
    """Return the data files in a folder or archive. Any other file is returned as it is."""
    if match.path.is_dir():
        return list(_list_data_files(match, context, settings, wanted))
    if archives.is_archive(match):
        folder = archives.unpack(match, context.store, settings.max_unpacked_bytes)
        return list(_list_data_files(File(match.name, folder), context, settings, wanted))
    return [match]


def is_data_file(name: str, settings: FileSettings, wanted: Wanted = DATA) -> bool:
    """Return whether to read a file, given its path relative to the source's folder.

    `include` decides if it is set. Otherwise the file needs a known format, and must not be a README,
    a licence or the like.
    """
    if settings.include:
        name = to_readable_name(name)
        return fnmatch(name, settings.include) or fnmatch(name, f"*/{settings.include}")
    has_format = bool(settings.format) or File(name, Path(name)).suffix in wanted.formats
    return has_format and not (wanted.is_data and _METADATA_FILE.fullmatch(PurePosixPath(name).name))


def _list_data_files(
    root: File, context: SourceContext, settings: FileSettings, wanted: Wanted
) -> Iterator[File]:
    """Yield the data files of the requested split below a folder, and count the others in the notes."""
    saved_files = _find_saved_dataset(root.path, settings.split)
    paths = saved_files or _walk(root.path, context.store.local)
    names = [path.relative_to(root.path).as_posix() for path in paths]
    if saved_files is None:
        for name in names:
            if not is_data_file(name, settings, wanted):
                suffix = File(name, root.path).suffix or "no suffix"
                context.notes[
                    f"files that are not {'data' if wanted.is_data else 'documents'}, skipped ({suffix})"
                ] += 1
                if (
                    wanted.is_data
                    and not settings.include
                    and suffix in DOCUMENT_FORMATS.keys() - DATA.formats
                ):
                    context.notes[f"documents among the skipped files; {_DOCUMENTS_HINT}"] += 1
        names = [name for name in names if is_data_file(name, settings, wanted)]
        if settings.split:
            split_names = splits.select_split(settings.split, names)
            if not split_names:
                raise splits.missing_split_error(root.name, settings.split, splits.find_splits(names))
            names = split_names
    for name in names:
        yield File(name if root.name == "." else f"{root.name}/{name}", root.path / name, root.path)


def _find_saved_dataset(folder: Path, split: str | None) -> list[Path] | None:
    """Return the files of a `save_to_disk` dataset in `folder`, or None if it holds none.

    The dataset may be wrapped in folders that hold nothing else, as is usual in an archive.
    """
    while True:
        entries = _list_visible(folder)
        files = splits.list_saved_dataset(folder, split)
        if files is not None or len(entries) != 1 or not entries[0].is_dir():
            return files
        folder = entries[0]


def _list_visible(folder: Path) -> list[Path]:
    """Return a folder's sorted entries, without hidden files, macOS metadata and Office lock files."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "~$")))
    except OSError as error:
        raise JobError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _walk(folder: Path, store_folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files below a folder in order. Skip the store, and symlinks that form a cycle."""
    ancestors = (*ancestors, folder.resolve())
    for path in _list_visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in (store_folder, *ancestors):
            yield from _walk(path, store_folder, ancestors)


def _download(context: SourceContext, settings: FileSettings, wanted: Wanted) -> File:
    """Download the source's URL, and refuse an HTML page, such as a login form, in place of the data."""
    from headrace.plugins.sources.downloads import Request, fetch  # keeps aiohttp out of pool workers

    (file,) = fetch([Request(context.path, settings.sha256)], context.store, settings)
    with open_bytes(file) as stream:
        head = stream.read(256)
    if wanted.is_data and _HTML_START.match(head) and settings.format != "text":
        raise JobError(f"{file.name} is a web page, not data. Give the address of the file itself.")
    return file


def _verify_sha256(files: list[File], expected: str) -> None:
    """Raise `JobError` unless `files` is a single file with the expected checksum."""
    if len(files) > 1 or files[0].path.is_dir():
        raise JobError(f"{files[0].name}: `sha256` is for a source that is one file.")
    actual = sha256_file(files[0].path)
    if actual != expected.lower():
        raise JobError(f"{files[0].name} has the SHA-256 {actual}, not {expected}.")
