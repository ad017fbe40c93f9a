"""Pieces whose records were changed or left out before they were stored, as redaction and erasure need."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec

from headrace.errors import Drop, Invalid, JobError
from headrace.plugin.base import Notes
from headrace.shards.parts import Piece
from headrace.store.hashing import digest

EDITED_FORMAT = "headrace.edited"
"""The format of a piece that the engine reads, and not its source: JSON with the notes and the records."""
_DROPPED_KEY = "headrace.dropped"
"""The only key of the record that stands in for one that was left out."""
_TYPE_KEY = "headrace.type"
SCALAR_TYPES = (bytes, datetime, date, time, timedelta, Decimal, UUID)
"""What a table's cell can hold besides the values of JSON."""

Records = Iterable[tuple[int, object]]
"""What `Source.read` yields."""
Edit = Callable[[int, object], object]
"""Takes a line and its raw record or `Drop`. Returns the very same object, another record, or a `Drop`."""


def read_piece(read: Callable[[Piece, Notes], Records], piece: Piece, notes: Notes) -> Records:
    """Return the records of a stored piece, edited or not. `read` is that of its source."""
    records: Records
    if piece.format == EDITED_FORMAT:
        own_notes, records = json.loads(
            piece.data, object_hook=_untag if _TYPE_KEY.encode() in piece.data else None
        )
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


def tag_scalar(value: object) -> dict[str, object]:
    """Return one of `SCALAR_TYPES` as JSON, or raise `TypeError`."""
    for scalar_type in SCALAR_TYPES:
        if isinstance(value, scalar_type):
            plain = value if type(value) is scalar_type else _to_base_type(value)
            return {_TYPE_KEY: scalar_type.__name__, "value": msgspec.to_builtins(plain)}
    raise TypeError(f"one has a {type(value).__name__}")


def _to_base_type(value: Any) -> object:
    """Convert the times of pandas, which Arrow gives for nanoseconds."""
    return value.to_pydatetime(warn=False) if hasattr(value, "tzinfo") else value.to_pytimedelta()


def _untag(value: dict[str, Any]) -> object:
    scalar_type = next((each for each in SCALAR_TYPES if each.__name__ == value.get(_TYPE_KEY)), None)
    return msgspec.convert(value["value"], scalar_type) if scalar_type else value


def _to_json(value: object) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, default=tag_scalar).encode()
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


def hash_raw(raw: object) -> str | None:
    """Return a hash of a raw record that the order of its keys does not change, or None unless it is JSON."""
    try:
        return digest(json.dumps(raw, sort_keys=True, default=tag_scalar).encode())
    except (TypeError, RecursionError):
        return None
