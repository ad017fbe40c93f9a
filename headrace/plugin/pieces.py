"""Pieces whose records were changed or left out before they were stored, as redaction and erasure need."""

import json
from collections.abc import Callable, Iterable, Iterator

from headrace.errors import Drop, Invalid, JobError
from headrace.plugin.base import Notes
from headrace.shards.parts import Piece

EDITED_FORMAT = "headrace.edited"
"""The format of a piece that the engine reads, and not its source: JSON with the notes and the records."""
_DROPPED_KEY = "headrace.dropped"
"""The only key of the record that stands in for one that was left out."""

Records = Iterable[tuple[int, object]]
"""What `Source.read` yields."""
Edit = Callable[[int, object], object]
"""Takes a line and its raw record or `Drop`. Returns the very same object, another record, or a `Drop`."""


def read_piece(read: Callable[[Piece, Notes], Records], piece: Piece, notes: Notes) -> Records:
    """Return the records of a stored piece, edited or not. `read` is that of its source."""
    records: Records
    if piece.format == EDITED_FORMAT:
        own_notes, records = json.loads(piece.data)
        notes.update(own_notes)
    else:
        records = read(piece, notes)
    return _restore_drops(records) if _DROPPED_KEY.encode() in piece.data else records


def encode_piece(records: Records, notes: Notes) -> Piece:
    """Return a piece of `EDITED_FORMAT`."""
    return Piece(EDITED_FORMAT, _to_json([notes, [(line, _store_drop(raw)) for line, raw in records]]))


def encode_record(raw: object) -> bytes:
    """Return a record or a `Drop` as a line of JSON that `read_piece` restores."""
    return _to_json(_store_drop(raw))


def _to_json(value: object) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False).encode()
    except TypeError as error:
        raise JobError(
            f"A record must be redacted or erased, and its source gives records that are not JSON: {error}."
        ) from None


def _store_drop(raw: object) -> object:
    return (
        {_DROPPED_KEY: [raw.reason, raw.detail, isinstance(raw, Invalid)]} if isinstance(raw, Drop) else raw
    )


def _restore_drops(records: Records) -> Iterator[tuple[int, object]]:
    for line, raw in records:
        match raw:
            case {"headrace.dropped": [str(reason), str(detail), bool(is_invalid)]}:
                raw = (Invalid if is_invalid else Drop)(reason, detail)
        yield line, raw


def edit_lines(piece: Piece, records: Records, edit: Edit, encode: Callable[[object], bytes]) -> Piece:
    """Return a piece that has a record on each line, with the lines of the edited ones encoded anew."""
    changes = {line: encode(edited) for line, raw in records if (edited := edit(line, raw)) is not raw}
    if not changes:
        return piece
    lines = enumerate(piece.data.split(b"\n"))
    return Piece(piece.format, b"\n".join(changes.get(number, line) for number, line in lines))
