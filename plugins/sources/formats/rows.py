"""Pieces for formats whose records are found while the file is cut: each is kept as JSON, with its line."""

from collections.abc import Iterable, Iterator
from json import JSONDecodeError, dumps, loads

import msgspec

from headrace.plugin import Invalid, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import ENCODING_HINT, check_size
from headrace.shards.parts import PART_BYTES

Row = tuple[int, bytes, str]
"""(line, the record as JSON, ""), or (line, b"", why there is no record)."""

_decode = msgspec.json.Decoder().decode


def pieces(origin: Origin, rows: Iterable[Row], settings: FileSettings) -> Iterator[tuple[Origin, Piece]]:
    held: list[Row] = []
    size = first = 0
    for line, data, fault in rows:
        if not held:
            first = line
        if len(data) > settings.max_record_bytes:
            check_size(origin.at(line - 1), len(data), settings)
        held.append((line - first, data, fault))
        size += len(data)
        if size >= PART_BYTES:
            yield Origin(origin.file, first, origin.unit), Piece("rows", msgspec.msgpack.encode(held))
            held, size = [], 0
    if held:
        yield Origin(origin.file, first, origin.unit), Piece("rows", msgspec.msgpack.encode(held))


def read(data: bytes) -> Iterator[tuple[int, object]]:
    for line, record, fault in msgspec.msgpack.decode(data, type=list[Row]):
        yield line, Invalid("malformed row", fault) if fault else parse_json(record)


def parse_json(data: bytes) -> object:
    """The value, or an `Invalid` that says what is wrong."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        pass
    # Python's own parser takes the NaN that Python writes, and its messages are clearer.
    try:
        value = loads(data.decode())
        dumps(value, ensure_ascii=False).encode()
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
