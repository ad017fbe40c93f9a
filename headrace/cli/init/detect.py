"""Looks at files, and has the kinds say what they are. It is the first half of `headrace init`."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.errors import JobError
from headrace.job.build import reader_for
from headrace.plugin import Drop, Guess, Kind, Notes, Peek, Source, SourceContext
from headrace.plugin.registry import PluginRef, load_installed
from headrace.plugins.fields import describe, keys_of
from headrace.plugins.sources import formats, splits
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.streams import File
from headrace.store import Store
from headrace.strings.urls import redact

_RECORDS = 200


@dataclass(frozen=True)
class Found:
    """Data that can be one source of a job."""

    place: dict[str, str]
    """Its `path`, and in an archive its `include`."""
    name: str
    kind: str
    guess: Guess
    role: str = "train"

    @property
    def reading(self) -> object:
        return self.kind, self.guess.source, self.role


class Survey:
    def __init__(self, folder: Path, store: Store, kind: str | None) -> None:
        self._folder, self._store, self._wanted = folder, store, kind
        self.kinds: dict[str, type[Kind[Any, Any]]] = dict(load_installed("kind"))
        if kind:
            wanted: type[Kind[Any, Any]] = PluginRef("kind", kind, folder).plugin
            mixing = {name: each for name, each in self.kinds.items() if each.objective == wanted.objective}
            self.kinds = mixing | {kind: wanted}
        self.unread: list[str] = []
        """The files that are left out, each with the cause."""

    def sources(self, paths: Sequence[str]) -> list[Found]:
        """As few as can be: one for a path, or for a folder's files of one suffix, if they are read alike."""
        each = {path: list(self._look(path)) for path in paths}
        tests = _test_files([one.name for found in each.values() for one in found if one])
        sources: list[Found] = []
        for path, found in each.items():
            known = [replace(one, role="eval") if one.name in tests else one for one in found if one]
            if len(known) == len(found) and all(one.reading == known[0].reading for one in known):
                sources.append(_together(known, path))
            else:
                sources += self._by_pattern(known)
        return sources

    def _look(self, path: str) -> Iterator[Found | None]:
        for name, kind in self.kinds.items():
            with suppress(JobError):  # its files are looked at one by one then
                reader, context = self._open(path, kind.source)
                if kind.source and next(reader.cut(context), None) and context.marks:
                    guess = kind.recognise(Peek(path, marks=frozenset(context.marks)))
                    if guess:
                        yield Found({"path": path}, redact(path), name, guess)
                        return
        reader, context = self._open(path, None)
        if not isinstance(reader, Files):
            raise JobError(
                f"{redact(path)}: `init` looks only at files. Write this source into the job yourself."
            )
        for file in reader.files(context):
            try:
                yield self._recognised(path, file, reader)
            except JobError as error:
                self.unread.append(str(error))
                yield None

    def _open(self, path: str, preferred: str | None) -> tuple[Source, SourceContext]:
        plugin: type[Source] = PluginRef("source", reader_for(path, preferred, ())).plugin
        return plugin(plugin.Settings()), SourceContext(path, self._folder, self._store, Notes())

    def _recognised(self, path: str, file: File, reader: Files) -> Found:
        pieces = formats.cut(file, reader.settings, Notes())
        raws = list(islice((raw for _, piece in pieces for _, raw in formats.read(piece)), _RECORDS))
        peek = Peek(file.name, [raw for raw in raws if not isinstance(raw, Drop)])
        guesses = [(name, guess) for name, kind in self.kinds.items() if (guess := kind.recognise(peek))]
        if not guesses:
            raise JobError(f"{file.name}: {_described(raws)}.")
        name, guess = max(guesses, key=lambda pair: (pair[0] == self._wanted, pair[1].certainty))
        inner = file.name.removeprefix(f"{redact(path)}/")
        alone = (self._folder / file.name).is_file() or file.name.startswith(("hf://", "s3://"))
        return Found(
            {"path": file.name} if alone else {"path": path, "include": glob.escape(inner)},
            file.name,
            name,
            guess,
        )

    def _by_pattern(self, files: list[Found]) -> Iterator[Found]:
        for pattern, group in groupby(files, _pattern):
            alike = list(group)
            matches = {str(PurePosixPath(name)) for name in glob.glob(pattern, root_dir=self._folder)}
            same = all(one.reading == alike[0].reading for one in alike)
            whole = len(alike) > 1 and same and matches == {one.name for one in alike}
            yield from [_together(alike, pattern)] if whole else alike


def _together(files: list[Found], path: str) -> Found:
    return replace(max(files, key=lambda one: one.guess.demands), place={"path": path}, name=redact(path))


def _test_files(names: list[str]) -> set[str]:
    """Those named for validation or test, beside one for training. Shared folders say nothing."""
    shared = len(list(takewhile(lambda same: len(set(same)) == 1, zip(*names, strict=False))))
    shared = (names[0][:shared] if names else "").rfind("/") + 1
    own = {name[shared:]: name for name in names}
    tests = {own[name] for split in ("validation", "test") for name in splits.named_for(split, list(own))}
    return tests if splits.named_for("train", list(own)) and len(tests) < len(own) else set()


def _pattern(found: Found) -> str:
    path = PurePosixPath(found.name)
    return str(PurePosixPath(glob.escape(str(path.parent)), f"*{path.suffix}"))


def _described(raws: Sequence[object]) -> str:
    if not raws:
        return "it holds no records"
    first = next((raw for raw in raws if not isinstance(raw, Drop)), raws[0])
    if isinstance(first, Drop):
        return f"{first.reason}: {first.detail}"
    return f"its layout is unknown: {keys_of(first) if isinstance(first, Mapping) else describe(first)}"
