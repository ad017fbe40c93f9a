"""Finds the files that a source's path names: a file, folder, glob, archive or URL."""

import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from headrace.errors import JobError
from headrace.plugin import SourceContext
from headrace.plugins.sources import archives, buckets, splits
from headrace.plugins.sources.formats import SUFFIXES
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, open_bytes
from headrace.settings.base import suggest
from headrace.strings.urls import redact, scheme

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog|citation|dataset_infos?)(\.(md|txt|json))?", re.IGNORECASE
)
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)


def local_matches(context: SourceContext) -> list[File]:
    """The files and folders that a local path names, in order of name."""
    pattern = os.path.expanduser(context.path)
    if (context.folder / pattern).exists():
        names = [pattern]
    else:
        names = sorted(glob.glob(pattern, root_dir=context.folder, recursive=True))
        if "**" in pattern:  # it names the files within the folders too
            names = [name for name in names if not (context.folder / name).is_dir()]
    if not names:
        wanted = context.folder / pattern
        if glob.has_magic(pattern):
            raise JobError(f"No file matches {wanted}.")
        beside = [path.name for path in wanted.parent.iterdir()] if wanted.parent.is_dir() else []
        hint = suggest(wanted.name, beside)
        raise JobError(f"There is no file or folder {wanted}.{f' {hint}' if hint.endswith('?') else ''}")
    return [
        File(os.path.normpath(name), context.folder / name, (context.folder / name).parent) for name in names
    ]


def find_files(context: SourceContext, settings: FileSettings) -> list[File]:
    if scheme(context.path) in ("http", "https"):
        roots = [_downloaded(context, settings)]
    else:
        roots = (
            buckets.copied(context.path, context.store, settings.max_download_bytes)
            if scheme(context.path)
            else local_matches(context)
        )
        if settings.sha256:
            _verify(roots, settings.sha256)
    files = [file for root in roots for file in expand(root, context, settings)]
    loose = set(roots).intersection(files)  # folders and archives have made their own choice
    names = [file.name for file in loose if not settings.include or is_data(file.name, settings)]
    chosen = set(splits.named_for(settings.split, names) if settings.split else names)
    files = [file for file in files if file not in loose or file.name in chosen]
    if names and settings.split and not files:
        raise splits.missing(redact(context.path), settings.split, splits.present(names))
    if not files:
        hint = "`include` matches none" if settings.include else f"it looks for {', '.join(SUFFIXES)}"
        raise JobError(f"{redact(context.path)} holds no data file: {hint}.")
    return files


def expand(root: File, context: SourceContext, settings: FileSettings) -> list[File]:
    """A file itself, or the data files in a folder or archive."""
    if root.path.is_dir():
        return list(_in_folder(root, context, settings))
    if archives.is_archive(root):
        folder = archives.unpack(root, context.store, settings.max_unpacked_bytes)
        return list(_in_folder(File(root.name, folder), context, settings))
    return [root]


def is_data(name: str, settings: FileSettings) -> bool:
    """Whether a file, named relative to its folder, is one to read."""
    if settings.include:
        return fnmatch(name, settings.include) or fnmatch(name, f"*/{settings.include}")
    known = settings.format or File(name, Path(name)).suffix in SUFFIXES
    return bool(known) and not _ABOUT_THE_DATA.fullmatch(PurePosixPath(name).name)


def _in_folder(root: File, context: SourceContext, settings: FileSettings) -> Iterator[File]:
    folder = root.path
    while len(inside := _visible(folder)) == 1 and inside[0].is_dir():  # an archive's top folder
        if splits.saved_dataset(folder, settings.split) is not None:
            break
        folder = inside[0]
    saved = splits.saved_dataset(folder, settings.split)
    names = [
        path.relative_to(root.path).as_posix() for path in saved or _walk(root.path, context.store.local)
    ]
    if saved is None:
        for name in names:
            if not is_data(name, settings):
                suffix = File(name, root.path).suffix or "no suffix"
                context.notes[f"files that are not data, skipped ({suffix})"] += 1
        names = [name for name in names if is_data(name, settings)]
        if settings.split:
            names, every = splits.named_for(settings.split, names), names
            if not names:
                raise splits.missing(root.name, settings.split, splits.present(every))
        elif len(splits.present(names)) > 1:
            found = " and ".join(splits.present(names))
            context.notes[f"folders whose {found} files were all read; `split` picks one"] += 1
    for name in names:
        yield File(name if root.name == "." else f"{root.name}/{name}", root.path / name, root.path)


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "~$")))
    except OSError as error:
        raise JobError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def _walk(folder: Path, store: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    above = (*above, folder.resolve())
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in (store, *above):
            yield from _walk(path, store, above)


def _downloaded(context: SourceContext, settings: FileSettings) -> File:
    from headrace.plugins.sources.downloads import Request, fetch  # pool workers do without aiohttp

    (file,) = fetch([Request(context.path, settings.sha256)], context.store, settings)
    with open_bytes(file) as stream:
        if _WEB_PAGE.match(stream.read(256)) and settings.format != "text":
            raise JobError(f"{file.name} is a web page, not data. Give the address of the file itself.")
    return file


def _verify(files: list[File], expected: str) -> None:
    from headrace.plugins.sources.downloads import sha256

    if len(files) > 1 or files[0].path.is_dir():
        raise JobError(f"{files[0].name}: `sha256` is for a source that is one file.")
    if (found := sha256(files[0].path)) != expected.lower():
        raise JobError(f"{files[0].name} has the SHA-256 {found}, not {expected}.")
