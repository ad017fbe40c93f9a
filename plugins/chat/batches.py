"""The `batches` stage: joins each request in a batch's input file to its result in the output file.

The two are paired by `custom_id`, or by Gemini's `key`, in any order. The ids are unique only within one
batch, so a request is first sought in the file of the matching name, then in the folder, and then anywhere.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec

from headrace.errors import JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources import formats
from headrace.shards.parts import Listing, Part
from headrace.steps.stage import StageOutput, Workspace, run_cached
from headrace.store import Store

_REQUEST_KEYS = ("body", "params", "request")
_RESULT_KEYS = ("response", "result", "error")
_SIDE_WORDS = re.compile(r"(input|output|request|response|result|error)s?|(?<![a-z])(in|out)(?![a-z])|[\W_]")
_SCOPES: tuple[Callable[[str], str], ...] = (
    lambda file: _SIDE_WORDS.sub("", file.lower()),
    lambda file: str(PurePosixPath(file).parent),
    lambda file: "",
)


class _Line(NamedTuple):
    """A request or a result, and where it is."""

    origin: Origin
    offset: int
    custom_id: str
    is_request: bool


def is_batch_line(raw: object) -> bool:
    """Return whether a raw record is a batch's request or its result, and not both."""
    if not isinstance(raw, dict) or not raw.keys() & {"custom_id", "key"}:
        return False
    if raw.keys() & {"messages", "prompt"}:
        return False
    return not any(map(raw.get, _RESULT_KEYS)) if _is_request(raw) else _has_object(raw, _RESULT_KEYS)


def _is_request(raw: dict[str, Any]) -> bool:
    return _has_object(raw, _REQUEST_KEYS)


def _has_object(raw: dict[str, Any], keys: tuple[str, ...]) -> bool:
    return any(isinstance(raw.get(key), dict) for key in keys)


def join_batches(workspace: Workspace, listing: Listing) -> Listing:
    """Run the stage on one source. A source with a converter is left to it."""
    if workspace.job.sources[listing.source].converter:
        return listing
    settings = "batches", [part.origins for part in listing.parts]
    return run_cached(workspace, listing, settings, lambda: _join(workspace.store, listing))


def _join(store: Store, listing: Listing) -> StageOutput:
    """Add each result to its request's line, and blank its own. The results are held in memory."""
    lines, results = [], {}
    for part in listing.parts:
        for origin, piece in zip(part.origins, store.get_value(part.data, list[Piece]), strict=True):
            for offset, raw in _iter_batch_lines(piece):
                line = _Line(origin, offset, str(raw.get("custom_id", raw.get("key"))), _is_request(raw))
                lines.append(line)
                if not line.is_request:
                    results[line] = msgspec.json.encode(raw)
    pairs = _match(lines)
    replacements: dict[Origin, dict[int, bytes | None]] = defaultdict(dict)
    for request, result in pairs:
        replacements[request.origin][request.offset] = results[result]
        replacements[result.origin][result.offset] = None

    parts = []
    for part in listing.parts:
        pieces = zip(part.origins, store.get_value(part.data, list[Piece]), strict=True)
        parts.append(
            Part(part.origins, store.put_value([_edit(each, replacements[at]) for at, each in pieces]))
        )
    notes = Notes({"batch results joined to their requests": len(pairs)})
    for request, result in pairs:
        if all(scope(request.origin.file) != scope(result.origin.file) for scope in _SCOPES[:-1]):
            notes["batch results whose request is in another folder, under another name"] += 1
    return StageOutput(parts=parts, notes=dict(+notes))


def _iter_batch_lines(piece: Piece) -> Iterator[tuple[int, Any]]:
    if piece.format == "jsonl":
        yield from ((offset, raw) for offset, raw in formats.read(piece) if is_batch_line(raw))


def _match(lines: list[_Line]) -> list[tuple[_Line, _Line]]:
    """Return the pairs of a request and its result. Raise `JobError` if an id leaves the pairing open."""
    pairs = []
    groups: dict[tuple[str, str], list[_Line]] = {}
    for scope in _SCOPES:
        groups = defaultdict(list)
        for line in lines:
            groups[scope(line.origin.file), line.custom_id].append(line)
        lines = []
        for group in groups.values():
            if len(group) == 2 and group[0].is_request != group[1].is_request:
                pairs.append((group[0], group[1]) if group[0].is_request else (group[1], group[0]))
            else:
                lines += group
    for group in groups.values():
        if len(group) > 2 and len({line.is_request for line in group}) == 2:
            places = ", ".join(line.origin.at(line.offset) for line in group[:4])
            raise JobError(
                f"The id {group[0].custom_id!r} is at {places}, so it is unclear which result "
                "answers which request. Put each batch's input and output in a folder of their own."
            )
    return pairs


def _edit(piece: Piece, replacements: dict[int, bytes | None]) -> Piece:
    """Return a piece of JSON Lines with results added to some lines, and with others blanked."""
    if not replacements:
        return piece
    lines = piece.data.split(b"\n")
    for offset, request in _iter_batch_lines(piece):
        if offset in replacements:
            result = replacements[offset]
            lines[offset] = msgspec.json.encode(request | msgspec.json.decode(result)) if result else b""
    return Piece(piece.format, b"\n".join(lines))
