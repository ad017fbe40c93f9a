"""Searches the manifests of a store, and so finds records that have since left their sources."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.erasure.scanning import Hit, Query, Scanner
from headrace.errors import CorruptFileError, JobError
from headrace.evaluation.samples import locate
from headrace.manifest import (
    Manifest,
    ManifestRaw,
    RawSource,
    SourceEntry,
    manifest_path,
    raw_path,
    read_manifest,
)
from headrace.plugin import Source
from headrace.plugin.registry import PluginRef
from headrace.runs.records import read_identities
from headrace.shards.parts import Listing, RecordIndex
from headrace.shards.topics import hex_to_keys, to_keys
from headrace.steps.screen import Screen
from headrace.store.hashing import digest_value
from headrace.store.versions import read_versioned
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class SourceHit(NamedTuple):
    source: str
    hit: Hit


class StoredSearch:
    """One query over any number of manifests. A part that several of them share is read once."""

    def __init__(self, workspace: Workspace, query: Query) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._query = query
        self._hits_by_part: dict[str, list[Hit]] = {}
        self._places_by_index: dict[str, list[tuple[int, int, str]]] = {}
        self.unsearchable: set[str] = set()
        """The manifests whose raw records could not be read. They may hold the text in an unread key."""

    def search(self, name: str) -> list[SourceHit]:
        """Return the matching records of a manifest, each also with the identities that it has there."""
        path = manifest_path(self._store, name)
        hits: list[SourceHit] = []
        try:
            contents = read_manifest(path)[1]
            hits += self._iter_by_identity(contents)
            if raw_path(path).exists():
                for raw in read_versioned(raw_path(path), ManifestRaw).sources:
                    hits += self._iter_raw(contents, raw)
                return hits
            hits += self._iter_decoded(contents)
        except (JobError, CorruptFileError) as error:
            log.warning("The manifest %s cannot be searched in full: %s", name, error)
        self.unsearchable.add(name)
        return hits

    def list_files(self, name: str) -> set[str]:
        sources = read_manifest(manifest_path(self._store, name))[1].sources
        return {origin.file for source in sources for shard in source.shards for origin in shard.origins}

    def _iter_raw(self, contents: Manifest, raw: RawSource) -> Iterator[SourceHit]:
        workspace = self._workspace
        source = next(
            (
                each
                for each in workspace.job.inputs
                if (each.name, each.reader.name) == (raw.name, raw.reader)
            ),
            None,
        )
        # Stored records have their identities in the record index, so only a new match is parsed.
        screen = Screen.for_source(workspace, source) if source and not self._query.hashes else None
        scanner = Scanner(self._query, PluginRef[Source]("source", raw.reader, workspace.job.folder), screen)
        scanner.reader.load()
        parts = {
            digest_value(raw.name, part.data, part.origins): part
            for part in self._store.get_value(raw.listing, Listing).parts
        }
        missing = [key for key in parts if key not in self._hits_by_part]
        calls = [(scanner, self._store, parts[key].origins, parts[key].data) for key in missing]
        self._hits_by_part |= zip(
            missing, workspace.pool.map(Scanner.scan_stored, calls, "search"), strict=True
        )
        hits = [hit for key in parts for hit in self._hits_by_part[key]]
        entry = next((each for each in contents.sources if each.name == raw.name), None)
        yield from (
            SourceHit(raw.name, hit) for hit in (self._add_identities(entry, hits) if entry else hits)
        )

    def _add_identities(self, source: SourceEntry, hits: list[Hit]) -> list[Hit]:
        """Add what the records were parsed to then, after any join, converter and filter."""
        identities, origins = defaultdict(set), {hit.origin for hit in hits}
        places = {(hit.origin, hit.offset) for hit in hits}
        for shard in (shard for shard in source.shards if not origins.isdisjoint(shard.origins)):
            index = self._store.get_value(shard.record_index, RecordIndex)
            for record, (piece, line) in enumerate(zip(index.pieces, index.lines, strict=True)):
                if (shard.origins[piece], line) in places and any(index.identity(record)):
                    identities[shard.origins[piece], line].add(index.identity(record).hex())
        return [hit._replace(hashes=hit.hashes | identities[hit.origin, hit.offset]) for hit in hits]

    def _iter_by_identity(self, contents: Manifest) -> Iterator[SourceHit]:
        wanted = hex_to_keys(self._query.hashes)
        for source in contents.sources if len(wanted) else ():
            for shard in source.shards:
                if shard.record_index not in self._places_by_index:
                    index = self._store.get_value(shard.record_index, RecordIndex)
                    self._places_by_index[shard.record_index] = [
                        (index.pieces[record], index.lines[record], index.identity(record).hex())
                        for record in np.flatnonzero(np.isin(to_keys(index.identities), wanted)).tolist()
                    ]
                for piece, line, identity in self._places_by_index[shard.record_index]:
                    yield SourceHit(source.name, Hit(shard.origins[piece], line, frozenset({identity}), ""))

    def _iter_decoded(self, contents: Manifest) -> Iterator[SourceHit]:
        """Search the tokens of a manifest that names no raw parts, as those of release 0.1.0 do not."""
        query = self._query
        if not (query.texts or query.places):
            return
        if not contents.recipes.keys() <= self._workspace.job.kinds.keys():
            raise JobError(f"it is of the kind {contents.kind}.")
        kinds = {name: self._workspace.create_kind(contents, name) for name in contents.recipes}
        indexes = (shard.record_index for source in contents.sources for shard in source.shards)
        for located in locate(self._store, contents, read_identities(self._store, indexes)):
            view = kinds[located.source.kind].show(located.source, located.row)
            text = "".join(text for text, _ in view.segments)
            texts = query.find_texts(text)
            if texts or not query.places.isdisjoint({located.origin.file, located.record}):
                shard, index = located.row.samples[0]
                identity = frozenset({shard.value("record_id", index).hex()})
                yield SourceHit(
                    located.source.name,
                    Hit(located.origin, located.offset, identity, query.excerpt(text), texts),
                )
