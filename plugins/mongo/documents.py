"""Turns documents into pieces whose records are known by their ids."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from bson import DBRef, Decimal128, ObjectId, json_util

from headrace.plugin import Origin, Piece
from headrace.plugins.sources.formats import rows
from headrace.plugins.sources.settings import FileSettings

T = TypeVar("T")

Document = dict[str, Any]


def id_as_text(value: object) -> str:
    """An ObjectId is its 24 digits, and any other id is JSON."""
    return str(value) if isinstance(value, ObjectId) else json_util.dumps(value)


def id_from_text(text: str) -> Any:
    return ObjectId(text) if len(text) == 24 and ObjectId.is_valid(text) else json_util.loads(text)


def in_batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def pieces(name: str, records: Iterable[tuple[str, Document | str]]) -> Iterator[tuple[Origin, Piece]]:
    """Each record is (its id, its document or what is wrong with it)."""
    ids: list[str] = []

    def numbered() -> Iterator[rows.Row]:
        for key, record in records:
            ids.append(key)
            yield (len(ids), b"", record) if isinstance(record, str) else (len(ids), _encode(record), "")

    # A piece is yielded as soon as it is full.
    for _, piece in rows.pieces(Origin(name), numbered(), FileSettings()):
        yield Origin(name, unit="row", ids=tuple(ids)), piece
        ids.clear()


def _plain(value: object) -> object:
    if isinstance(value, DBRef):
        return value.id
    if isinstance(value, Decimal128):
        return float(value.to_decimal())
    if isinstance(value, int | bytes):  # bson's own subclasses
        return int(value) if isinstance(value, int) else bytes(value)
    return str(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode
