"""The first half of `headrace init`: reads the start of each file, and asks the kinds what it is."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict

from headrace.errors import JobError
from headrace.job.build import find_reader
from headrace.plugin import Drop, Guess, Kind, Notes, Peek, Source, SourceContext
from headrace.plugin.registry import PluginRef, load_installed
from headrace.plugins.sources import formats, splits
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.streams import File
from headrace.plugins.values import describe_keys, describe_value
from headrace.store import Store
from headrace.strings.urls import redact

_MAX_RECORDS_PER_FILE = 200


class SourceLocation(TypedDict):
    """The keys of a source that say where its data is."""

    path: str
    include: NotRequired[str]
    """The pattern for one file within `path`, if that file has no path of its own, as in an archive."""


@dataclass(frozen=True)
class DetectedSource:
    """Data that a kind has recognised, and that can be one entry in a job's `sources`."""

    location: SourceLocation
    name: str
    """The file or path, without passwords, for messages."""
    kind: str
    guess: Guess
    role: str = "train"

    def can_merge_with(self, other: "DetectedSource") -> bool:
        """Return whether both have the same kind, source keys and role, so that one entry can read both."""
        return (self.kind, self.guess.source, self.role) == (other.kind, other.guess.source, other.role)


class Detector:
    """Finds the sources in some paths, which are relative to the job's `folder`.

    With a `kind`, only kinds that share its objective are asked, and it wins any file that it recognises.
    """

    def __init__(self, folder: Path, store: Store, kind: str | None) -> None:
        self._folder = folder
        self._store = store
        self._preferred_kind = kind
        self.kinds: dict[str, type[Kind[Any, Any]]] = dict(load_installed("kind"))
        if kind:
            preferred: type[Kind[Any, Any]] = PluginRef("kind", kind, folder).plugin
            compatible = {
                name: plugin for name, plugin in self.kinds.items() if plugin.objective == preferred.objective
            }
            self.kinds = compatible | {kind: preferred}
        else:
            self.kinds = {name: plugin for name, plugin in self.kinds.items() if not plugin.is_opt_in}
        self.skipped: list[str] = []
        """A message for each file that is left out, with the cause."""
        self.remarks: list[str] = []

    def detect_sources(self, paths: Sequence[str]) -> list[DetectedSource]:
        """Return as few sources as possible: one for a path, a glob pattern or, failing those, a file."""
        sources = self._detect_paths(paths)
        yielding = [each for each in sources if self.kinds[each.kind].yields_in_mixtures]
        if not 0 < len(yielding) < len(sources):
            return sources
        self.kinds = {name: kind for name, kind in self.kinds.items() if not kind.yields_in_mixtures}
        self.skipped.clear()
        self.remarks += [
            f"{each.name}: it is {each.kind} data, which cannot be mixed with the rest, and so is not "
            f"read as that. `--kind {each.kind}` writes a job for it."
            for each in yielding
        ]
        return self._detect_paths(paths)

    def _detect_paths(self, paths: Sequence[str]) -> list[DetectedSource]:
        files_by_path = {path: list(self._detect_files(path)) for path in paths}
        test_files = _find_test_files(
            [file.name for files in files_by_path.values() for file in files if file]
        )
        sources: list[DetectedSource] = []
        for path, files in files_by_path.items():
            recognised = [
                replace(file, role="eval") if file.name in test_files else file for file in files if file
            ]
            if len(recognised) == len(files) and self._can_read_whole(path, recognised):
                sources.append(_merge(recognised, path))
            else:
                sources += self._merge_by_suffix(recognised)
        return sources

    def _detect_files(self, path: str) -> Iterator[DetectedSource | None]:
        """Yield a source for each file in `path`, or None for a file that is left out.

        If a kind's own source plugin reads the path as a whole, such as a BEIR collection, yield only that.
        """
        for name, kind in self.kinds.items():
            with suppress(JobError):  # the path's files are then looked at one by one
                reader, context = self._open_source(path, kind.source)
                if not kind.source:
                    continue
                first_part = next(reader.cut(context), None)  # reading it sets `context.marks`
                if first_part and context.marks:
                    guess = kind.recognise(Peek(path, marks=frozenset(context.marks)))
                    if guess:
                        yield DetectedSource({"path": path}, redact(path), name, guess)
                        return
        reader, context = self._open_source(path, None)
        if not isinstance(reader, Files):
            raise JobError(
                f"{redact(path)}: `init` looks only at files. Write this source into the job yourself."
            )
        for file in self._list_files(reader, context):
            try:
                yield self._detect_file(path, file, reader)
            except JobError as error:
                self.skipped.append(str(error))
                yield None

    def _can_read_whole(self, path: str, files: list[DetectedSource]) -> bool:
        """Return whether one source at `path` reads just these files."""
        return _can_merge(files)

    def _list_files(self, reader: Files, context: SourceContext) -> list[File]:
        return reader.files(context)

    def _ask_kinds(self, peek: Peek) -> dict[str, Guess]:
        return {name: guess for name, kind in self.kinds.items() if (guess := kind.recognise(peek))}

    def _open_source(self, path: str, preferred_source: str | None) -> tuple[Source, SourceContext]:
        plugin: type[Source] = PluginRef("source", find_reader(path, preferred_source, ())).plugin
        return plugin(plugin.Settings()), SourceContext(path, self._folder, self._store, Notes())

    def _detect_file(self, path: str, file: File, reader: Files) -> DetectedSource:
        """Show a file's first records to every kind, and take the best guess. Raises `JobError` for none."""
        pieces = formats.cut(file, reader.settings, Notes())
        all_records = (record for _, piece in pieces for _, record in formats.read(piece))
        records = list(islice(all_records, _MAX_RECORDS_PER_FILE))
        peek = Peek(file.name, [record for record in records if not isinstance(record, Drop)])
        guesses = self._ask_kinds(peek)
        if not guesses:
            raise JobError(f"{file.name}: {_explain_unrecognised(records)}.")
        best = max(guesses, key=lambda name: (name == self._preferred_kind, guesses[name].certainty))
        location: SourceLocation
        if (self._folder / file.name).is_file() or file.name.startswith(("hf://", "s3://")):
            location = {"path": file.name}
        else:
            member = file.name.removeprefix(f"{redact(path)}/")
            location = {"path": path, "include": glob.escape(member)}
        return DetectedSource(location, file.name, best, guesses[best])

    def _merge_by_suffix(self, files: list[DetectedSource]) -> Iterator[DetectedSource]:
        """Merge consecutive files into FOLDER/*.SUFFIX, where that pattern matches them and no others."""
        for pattern, group in groupby(files, _suffix_pattern):
            members = list(group)
            matches = {str(PurePosixPath(name)) for name in glob.glob(pattern, root_dir=self._folder)}
            if len(members) > 1 and _can_merge(members) and matches == {file.name for file in members}:
                yield _merge(members, pattern)
            else:
                yield from members


def _can_merge(files: list[DetectedSource]) -> bool:
    return all(file.can_merge_with(files[0]) for file in files)


def _merge(files: list[DetectedSource], path: str) -> DetectedSource:
    """Return one source at `path`, with the guess of the file that demands most of the model."""
    most_demanding = max(files, key=lambda file: file.guess.demands)
    guess = replace(most_demanding.guess, scorers=find_common_scorers(files))
    return replace(most_demanding, location={"path": path}, name=redact(path), guess=guess)


def find_common_scorers(sources: Sequence[DetectedSource]) -> list[str]:
    """Return the scorers that all of the sources propose."""
    return [name for name in sources[0].guess.scorers if all(name in each.guess.scorers for each in sources)]


def _find_test_files(names: list[str]) -> set[str]:
    """Return the files that are named for validation or test, provided that one is named for training.

    The folders that all files share are ignored, because their names say nothing about a split.
    """
    shared = splits.find_shared_folder(names)
    full_names = {name.removeprefix(shared): name for name in names}
    short_names = list(full_names)
    test_files = {
        full_names[name]
        for split in ("validation", "test", "eval")
        for name in splits.select_split(split, short_names)
    }
    if splits.select_split("train", short_names) and len(test_files) < len(full_names):
        return test_files
    return set()


def _suffix_pattern(file: DetectedSource) -> str:
    """Return the glob pattern for all files with this file's folder and suffix."""
    path = PurePosixPath(file.name)
    return str(PurePosixPath(glob.escape(str(path.parent)), f"*{path.suffix}"))


def _explain_unrecognised(records: Sequence[object]) -> str:
    """Say what a file holds that no kind has recognised, going by its first readable record."""
    if not records:
        return "it holds no records"
    first = next((record for record in records if not isinstance(record, Drop)), records[0])
    if isinstance(first, Drop):
        return f"{first.reason}: {first.detail}"
    layout = describe_keys(first) if isinstance(first, Mapping) else describe_value(first)
    return f"its layout is unknown: {layout}"
