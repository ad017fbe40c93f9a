"""Conversion of MongoDB documents to pieces, whose origins name each record by its id."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar
from uuid import UUID

import msgspec
from bson import Binary, DBRef, Decimal128, ObjectId, json_util

from headrace.plugin import Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings

T = TypeVar("T")

Document = dict[str, Any]


def id_to_text(value: object) -> str:
    """Return a document's `_id` as text: 24 hex digits for an ObjectId, and Extended JSON for any other."""
    return str(value) if isinstance(value, ObjectId) else json_util.dumps(normalize_id(value))


def normalize_id(value: object) -> object:
    """Return a UUID as binary data, which is how it arrives unless the URI sets `uuidRepresentation`."""
    if isinstance(value, dict):
        return {key: normalize_id(item) for key, item in value.items()}
    return Binary.from_uuid(value) if isinstance(value, UUID) else value


def id_from_text(text: str) -> Any:
    """Return the `_id` that `id_to_text` turned into `text`."""
    return ObjectId(text) if len(text) == 24 and ObjectId.is_valid(text) else json_util.loads(text)


def batched(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    """Yield consecutive slices of at most `size` items."""
    return (items[start : start + size] for start in range(0, len(items), size))


def to_pieces(name: str, records: Iterable[tuple[str, Document | str]]) -> Iterator[tuple[Origin, Piece]]:
    """Pack records into pieces. Each record is its id, and either its document or an error message."""
    piece_ids: list[str] = []

    def to_rows() -> Iterator[rows.Row]:
        for record_id, record in records:
            piece_ids.append(record_id)
            number = len(piece_ids)
            yield (number, b"", record) if isinstance(record, str) else (number, _encode_json(record), "")

    # `rows.to_pieces` never reads ahead, so `piece_ids` holds exactly the ids of the piece that it yields.
    for _, piece in rows.to_pieces(Origin(name), to_rows(), FileSettings()):
        yield Origin(name, unit="row", ids=tuple(piece_ids)), piece
        piece_ids.clear()


def _bson_to_builtin(value: object) -> object:
    """Convert a BSON value that `msgspec` cannot encode to a built-in type."""
    if isinstance(value, DBRef):
        return value.id
    if isinstance(value, Decimal128):
        return float(value.to_decimal())
    if isinstance(value, int | bytes):  # subclasses such as `Int64` and `Binary`
        return int(value) if isinstance(value, int) else bytes(value)
    return str(value)


_encode_json = msgspec.json.Encoder(enc_hook=_bson_to_builtin).encode
