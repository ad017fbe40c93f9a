"""Reads the raw text of a few records back from the store, so that a report can show what was dropped."""

import json
from contextlib import suppress

from headrace.errors import CorruptFileError
from headrace.plugin import Notes
from headrace.plugin.pieces import read_piece
from headrace.runs.history import history_of
from headrace.shards.parts import Listing, Origin, Piece
from headrace.strings.urls import redact_values
from headrace.workspace import Workspace


def find_excerpts(
    workspace: Workspace, manifest_digest: str, source_name: str, records: set[str]
) -> dict[str, str]:
    """Return the redacted JSON text of the records with these origins, by origin, as far as it can be had.

    Raw parts are kept only for the job's last preparation, so another manifest gives nothing. A record is
    also left out unless it is a JSON object or array.
    """
    store = workspace.store
    preparation = history_of(workspace).preparation()
    source = next((source for source in workspace.job.inputs if source.name == source_name), None)
    if not (records and source and preparation):
        return {}
    if preparation.manifest != manifest_digest or source_name not in preparation.listings:
        return {}
    excerpts = {}
    with suppress(CorruptFileError, RecursionError):
        listing = store.get_value(preparation.listings[source_name], Listing)
        if listing.marks:  # only a stage can read such pieces
            return {}
        origins = [origin for part in listing.parts for origin in part.origins]
        needed_pieces = {_find_piece(origins, record) for record in records}
        for part in listing.parts:
            if needed_pieces.isdisjoint(part.origins):
                continue
            for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
                if origin not in needed_pieces:
                    continue
                for line, raw in read_piece(source.reader.plugin.read, piece, Notes()):
                    if isinstance(raw, dict | list) and origin.at(line) in records:
                        excerpts[origin.at(line)] = json.dumps(redact_values(raw), ensure_ascii=False)
    return excerpts


def _find_piece(origins: list[Origin], record: str) -> Origin | None:
    """Return the origin of a record's piece: the last one of its file that starts at or before it."""
    return next((origin for origin in reversed(origins) if origin.may_contain(record)), None)
