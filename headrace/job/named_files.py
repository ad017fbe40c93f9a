"""Finds the files beside a job that it needs, and that are small enough for a deployment to carry."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from headrace.job.interpolation import reveal
from headrace.job.job import Job
from headrace.strings.encoding import decode_text
from headrace.strings.references import REFERENCE
from headrace.strings.urls import has_secret, holds_secret, scheme

MAX_BYTES = 16 << 20
MAX_FILES = 1000
"""These two limit each path that the job names."""

_MAX_PATH_LENGTH = 255
_KEYS_WITHOUT_FILES = ("name", "notify", "schedule", "gate")


@dataclass
class NamedFiles:
    """The result of `find_named_files`."""

    files: dict[str, Path] = field(default_factory=dict)
    """By their paths within the job's folder. The job file comes first."""
    sources: list[str] = field(default_factory=list)
    """The sources that are among them."""
    left_out: list[str] = field(default_factory=list)
    """The paths that are too large, or lie outside the folder."""
    destinations: list[str] = field(default_factory=list)
    """The relative paths that exports write to, which a worker with only a copy cannot do."""


def can_be_carried(job: Job) -> bool:
    """Return False if the job file spells out a secret, which must not reach the store."""
    text = decode_text(job.file.read_bytes())
    return not (has_secret(text) or holds_secret(yaml.safe_load(text)))


def find_named_files(job: Job, *, with_sources: bool = True) -> NamedFiles:
    """Return the job file, what its strings name, and what its plugin files name.

    Other files stay behind, since a job's folder may also hold keys, or be a home folder.
    """
    with_sources = with_sources and not job.raw_filters  # the copy would put their personal data in the store
    found, sources = NamedFiles({job.file.name: job.file}), {source.shown_path for source in job.inputs}
    values = {key: value for key, value in job.raw_values.items() if key not in _KEYS_WITHOUT_FILES}
    values["export"] = [export.ref.name for export in job.exports]  # an export's `path` is a destination
    for written in dict.fromkeys(_iter_strings(values)):
        text, is_source = reveal(written), written in sources
        if scheme(text) or not 0 < len(text) <= _MAX_PATH_LENGTH or (is_source and not with_sources):
            continue
        if is_source and REFERENCE.search(text) and not REFERENCE.match(text):  # its value is not known here
            found.left_out.append(written)
        plugin_file = job.folder / f"{text.partition(':')[0].replace('.', '/')}.py"
        if ":" in text and os.path.isfile(plugin_file):
            paths = _take_if_small(_list_plugin_files(plugin_file))
        else:
            paths = _take_if_small(_iter_matches(job.folder, text, is_glob=is_source))
        names = [os.path.relpath(path, job.folder) for path in paths or ()]
        if (
            paths is None
            or (paths and text.startswith(("/", "~")))
            or any(n.startswith("../") for n in names)
        ):
            found.left_out.append(written)
        elif paths:
            found.files |= dict(zip(names, paths, strict=True))
            found.sources += [written] * is_source
    destinations = [str(export.ref.values.get("path", "/")) for export in job.exports]
    found.destinations = [
        path for path in destinations if not (scheme(path) or path.startswith(("/", "~", "$")))
    ]
    return found


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _iter_matches(folder: Path, text: str, *, is_glob: bool) -> Iterator[Path]:
    """Yield the files that a path or glob stands for, but not the hidden ones within a folder."""
    pattern = os.path.expanduser(text)
    is_literal = os.path.exists(folder / pattern) or not is_glob
    for name in [pattern] if is_literal else glob.iglob(pattern, root_dir=folder, recursive=True):
        path = folder / name
        inner = glob.iglob("**", root_dir=path, recursive=True) if os.path.isdir(path) else [""]
        yield from (path / each for each in inner if os.path.isfile(path / each))


def _list_plugin_files(plugin_file: Path) -> list[Path]:
    """Return a plugin's file, and the files beside it whose names are in its code, and so on for modules."""
    found, siblings = [plugin_file], sorted(filter(Path.is_file, plugin_file.parent.glob("[!.]*")))
    for module in (path for path in found if path.suffix == ".py"):  # `found` grows meanwhile
        code = module.read_text(errors="replace")
        for path in siblings:
            name = re.escape(path.name)
            pattern = (
                rf"(from|import) {re.escape(path.stem)}\b" if path.suffix == ".py" else rf"['\"/]{name}['\"]"
            )
            if path not in found and re.search(pattern, code):
                found.append(path)
    return found


def _take_if_small(paths: Iterable[Path]) -> list[Path] | None:
    taken, size = [], 0
    for path in paths:
        taken.append(path)
        size += path.stat().st_size
        if size > MAX_BYTES or len(taken) > MAX_FILES:
            return None
    return taken
