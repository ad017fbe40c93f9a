"""Finds the raw text of a few records again, to show what was dropped."""

import json
from contextlib import suppress
from itertools import chain

from headrace.errors import CorruptFileError
from headrace.plugin import Notes
from headrace.runs.history import history_of
from headrace.shards.parts import Listing, Piece
from headrace.strings.urls import redact_values
from headrace.workspace import Workspace


def excerpts(workspace: Workspace, manifest: str, source: str, records: set[str]) -> dict[str, str]:
    """By origin. Only a job's last preparation keeps the raw parts, and only objects can be shown."""
    last, found = history_of(workspace).preparation(), dict[str, str]()
    store, own = workspace.store, next((each for each in workspace.job.inputs if each.name == source), None)
    if not (records and own and last and last.manifest == manifest and source in last.listings):
        return found
    with suppress(CorruptFileError, RecursionError):
        listing = store.get_value(last.listings[source], Listing)
        parts = [] if listing.marks else listing.parts  # pieces with marks are for a stage to read
        origins = list(chain.from_iterable(part.origins for part in parts))
        # A record lies in the last piece of its file that starts at or before it.
        wanted = {next((o for o in reversed(origins) if o.may_hold(record)), None) for record in records}
        for part in (part for part in parts if not wanted.isdisjoint(part.origins)):
            for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
                if origin in wanted:
                    for line, raw in own.reader.plugin.read(piece, Notes()):
                        if isinstance(raw, dict | list) and origin.at(line) in records:
                            found[origin.at(line)] = json.dumps(redact_values(raw), ensure_ascii=False)
    return found
