"""Finds the records that `headrace erase` was asked about, in the sources and in the store."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from headrace.erasure.owners import find_owners
from headrace.erasure.scanning import Query, Scanner
from headrace.erasure.stored import SourceHit, StoredSearch
from headrace.errors import HeadraceError, JobError
from headrace.job.job import Job, JobSource
from headrace.manifest import manifest_path
from headrace.plugin import Source
from headrace.plugin.registry import PluginRef
from headrace.reports.trace import resolve_origin
from headrace.runs.history import history_of
from headrace.shards.parts import Bundle, bundle_pieces, conceal_origins
from headrace.steps.screen import Screen
from headrace.store.downloads import record_downloads
from headrace.store.paths import modified_time
from headrace.strings.references import conceal
from headrace.workspace import Workspace


class Request(NamedTuple):
    """The values of `--match`, `--record` and `--also`."""

    texts: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()


@dataclass(frozen=True)
class Findings:
    """The result of `find_records`."""

    present: list[SourceHit]
    """The matching records that the sources hold now."""
    past: list[SourceHit]
    """Those that only the store has, each at its latest place."""
    hashes: frozenset[str]
    holders: dict[str, set[str]]
    """The manifests that hold any of them, with the jobs that need each."""
    unsearchable: set[str]
    """The job's manifests that could not be shown to lack them."""
    unreadable: dict[str, str]
    """By source, why it could not be read."""
    unmatched: list[str]
    """The texts that no record has."""


def find_records(workspace: Workspace, request: Request) -> Findings:
    """Find the records that have one of the texts or are at one of the places, and then their copies."""
    owners, job = find_owners(workspace.store), history_of(workspace).folder.name
    newest_first = sorted(owners, key=lambda name: -modified_time(manifest_path(workspace.store, name)))
    own = [name for name in newest_first if job in owners[name]]
    texts, places, sources = request.texts, request.places, _PresentSearch(workspace, request.exports)
    with record_downloads() as downloads:
        present_places, past_places = _resolve_places(workspace, places, sources, own)
        present = sources.search(Query(texts, frozenset(present_places)))
        by_text = StoredSearch(workspace, Query(texts))
        stored = {name: by_text.search(name) if texts else [] for name in newest_first}
        for name, wanted in past_places.items():
            stored[name] += StoredSearch(workspace, Query(places=frozenset(wanted))).search(name)
        _check_found(present_places | set(chain(*past_places.values())), [*present, *chain(*stored.values())])

        hashes = frozenset().union(
            *(each.hit.hashes for each in chain(present, *map(stored.__getitem__, own)))
        )
        by_hash = StoredSearch(workspace, Query(hashes=hashes))
        if hashes:
            present += sources.search(Query(hashes=hashes))
            for name in newest_first:
                stored[name] += by_hash.search(name)
        downloads.must_go = bool(present or sources.is_screened)

    past = [each for name in own for each in stored[name]]
    present = list({(each.source, each.hit.record): each for each in reversed(present)}.values())
    present.sort(
        key=lambda each: (each.source, each.hit.origin.file, each.hit.origin.first + each.hit.offset)
    )
    return Findings(
        present,
        _drop_repeats(past, present),
        hashes.union(*(each.hit.hashes for each in past)),
        {name: owners[name] for name, hits in stored.items() if hits},
        (by_text.unsearchable | by_hash.unsearchable).intersection(own),
        sources.unreadable,
        [text for text in texts if not any(text in each.hit.texts for each in (*present, *past))],
    )


class _PresentSearch:
    """Reads the job's sources as they are now, and stores nothing of them."""

    def __init__(self, workspace: Workspace, exports: Sequence[str]) -> None:
        self._workspace = workspace
        self._sources = [*workspace.job.inputs, *(_describe_export(workspace.job, path) for path in exports)]
        self.unreadable: dict[str, str] = {}
        self.is_screened = Screen.for_source(workspace, workspace.job.inputs[0]).is_active

    def search(self, query: Query) -> list[SourceHit]:
        workspace, hits = self._workspace, []
        for source in self._sources if query != Query() else ():
            scanner = Scanner(query, source.reader, Screen.for_source(workspace, source))
            for chunk in workspace.pool.split(self._iter_bundles(source)):
                found = workspace.pool.map(Scanner.scan, [(scanner, *bundle) for bundle in chunk], "search")
                hits += [SourceHit(source.name, hit) for hit in chain(*found)]
        return hits

    def list_files(self) -> set[str]:
        bundles = chain.from_iterable(map(self._iter_bundles, self._sources))
        return {origin.file for origins, _ in bundles for origin in origins}

    def _iter_bundles(self, source: JobSource) -> Iterator[Bundle]:
        if source.name in self.unreadable:
            return
        try:
            reader, context = self._workspace.open_source(source)
            for origins, pieces in bundle_pieces(reader.cut(context), reader.part_bytes):
                yield conceal_origins(origins), pieces
        except (HeadraceError, OSError) as error:
            self.unreadable[source.name] = conceal(str(error))


def _describe_export(job: Job, path: str) -> JobSource:
    """Return a source that reads an old export as the job's first training source is read."""
    if not Path(path).exists():
        raise JobError(f"--also: there is no file or folder {path}.")
    first = min(job.sources, key=lambda source: source.role != "train")
    reader = first.reader if "" in first.reader.plugin.schemes else PluginRef[Source]("source", "files")
    return replace(first, name=path, path=str(Path(path).absolute()), reader=reader)


def _resolve_places(
    workspace: Workspace, places: Sequence[str], sources: _PresentSearch, manifests: Sequence[str]
) -> tuple[set[str], dict[str, set[str]]]:
    """Return the places in files that the sources have, and the others by the newest manifest with the file.

    A line of a file that still exists is never sought in the store, where it may be another record.
    """
    if not places:
        return set(), {}
    stored, files = StoredSearch(workspace, Query()), sources.list_files()
    past_files = {file: name for name in reversed(manifests) for file in stored.list_files(name)}
    present: set[str] = set()
    past: dict[str, set[str]] = {}
    for place in places:
        file, suffix = resolve_origin(files | past_files.keys(), conceal(place), workspace.job.folder)
        spellings = {f"{file}{separator}{suffix[1:]}" for separator in ":#"} if suffix else {file}
        (present if file in files else past.setdefault(past_files[file], set())).update(spellings)
    return present, past


def _check_found(places: set[str], hits: list[SourceHit]) -> None:
    """Raise `JobError` for a place at which no record starts, in either of its spellings."""
    found = {name.replace("#", ":") for _, hit in hits for name in (hit.record, hit.origin.file)}
    if missing := sorted({place.replace("#", ":") for place in places} - found):
        raise JobError(f"--record: no record starts at {missing[0]}.")


def _drop_repeats(hits: list[SourceHit], listed: list[SourceHit]) -> list[SourceHit]:
    """Return the hits that are neither among `listed` nor an earlier one again, at whichever line."""

    def identify(each: SourceHit) -> frozenset[str]:
        return each.hit.hashes or frozenset({each.hit.excerpt})  # an unreadable record has no hash

    known, distinct = set().union(*map(identify, listed)), []
    for each in hits:
        if known.isdisjoint(identify(each)):
            distinct.append(each)
        known |= identify(each)
    return distinct
