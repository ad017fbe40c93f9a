"""The piece format `rows`, for files whose records must be parsed in order to cut them, such as CSV.

A piece is a MessagePack list of `Row`s, whose lines count from the piece's first.
"""

from collections.abc import Iterable, Iterator
from json import JSONDecodeError, dumps, loads

import msgspec

from headrace.plugin import Invalid, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import ENCODING_HINT, check_record_size
from headrace.shards.parts import PART_BYTES

Row = tuple[int, bytes, str]
"""Either (line, the record as JSON, "") or, for a malformed record, (line, b"", an error message)."""

_decode_json = msgspec.json.Decoder().decode


def to_pieces(origin: Origin, rows: Iterable[Row], settings: FileSettings) -> Iterator[tuple[Origin, Piece]]:
    """Group rows into pieces of about `PART_BYTES`, and yield each piece before reading the next row."""
    buffer: list[Row] = []
    size = first_line = 0
    for line, data, error in rows:
        if not buffer:
            first_line = line
        if len(data) > settings.max_record_bytes:
            check_record_size(origin.at(line - 1), len(data), settings)
        buffer.append((line - first_line, data, error))
        size += len(data)
        if size >= PART_BYTES:
            yield Origin(origin.file, first_line, origin.unit), Piece("rows", msgspec.msgpack.encode(buffer))
            buffer = []
            size = 0
    if buffer:
        yield Origin(origin.file, first_line, origin.unit), Piece("rows", msgspec.msgpack.encode(buffer))


def read(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield each record of a piece, or an `Invalid`, after its line within the piece."""
    for line, record, error in msgspec.msgpack.decode(data, type=list[Row]):
        yield line, Invalid("malformed row", error) if error else parse_json(record)


def parse_json(data: bytes) -> object:
    """Return the JSON value in `data`, or an `Invalid` that says what is wrong with it."""
    try:
        return _decode_json(data)
    except (ValueError, RecursionError):
        pass
    # Python's own parser is slower, but accepts the NaN that Python writes, and has clearer messages.
    try:
        value = loads(data.decode())
        dumps(value, ensure_ascii=False).encode()  # raises for a lone surrogate
    except UnicodeDecodeError:
        return Invalid("not UTF-8", ENCODING_HINT)
    except UnicodeEncodeError:
        return Invalid("invalid JSON", "a \\u escape holds half of a surrogate pair")
    except JSONDecodeError as error:
        return Invalid("invalid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}")
    except ValueError as error:
        return Invalid("invalid JSON", str(error))
    except RecursionError:
        return Invalid("nested too deeply")
    return value
