"""Parquet, and the Arrow files of a dataset that was saved to disk."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from json import loads
from typing import IO, Any

import pyarrow as pa

from headrace.errors import JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_size, open_bytes, too_large
from headrace.shards.parts import PART_BYTES

_BATCH_ROWS = 64


def cut_parquet(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    import pyarrow.parquet

    with _opened(file, "Parquet") as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        sizes = (table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups))
        if sum(sizes) > settings.max_unpacked_bytes:
            raise too_large(file.name, settings.max_unpacked_bytes)
        yield from _pieces(file, table.iter_batches(_BATCH_ROWS), settings)


def cut_arrow(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    with _opened(file, "Arrow") as stream:
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        whole = pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(stream).read_all().to_batches()
        small = (b.slice(start, _BATCH_ROWS) for b in whole for start in range(0, len(b), _BATCH_ROWS))
        yield from _pieces(file, small, settings)


def read(data: bytes) -> Iterator[tuple[int, object]]:
    table = pa.ipc.open_stream(data).read_all()
    restore = _restorer(pa.struct(list(table.schema)))
    return enumerate(map(restore, table.to_pylist(maps_as_pydicts="lossy")))


@contextmanager
def _opened(file: File, format_name: str) -> Iterator[IO[bytes]]:
    with open_bytes(file) as stream:
        try:
            yield stream
        except pa.ArrowException as error:
            raise JobError(f"{file.name} is not a whole {format_name} file: {error}") from None


def _pieces(
    file: File, batches: Iterable[pa.RecordBatch], settings: FileSettings
) -> Iterator[tuple[Origin, Piece]]:
    first, size = 1, 0
    held: list[pa.RecordBatch] = []
    for batch in batches:
        for row in range(len(batch)) if batch.nbytes > settings.max_record_bytes else ():
            number = first + sum(map(len, held)) + row
            check_size(f"{file.name}#{number}", batch.slice(row, 1).nbytes, settings)
        held.append(batch)
        size += batch.nbytes
        if size >= PART_BYTES:
            yield Origin(file.name, first, "row"), _piece(held)
            first, size, held = first + sum(map(len, held)), 0, []
    if held:
        yield Origin(file.name, first, "row"), _piece(held)


def _piece(batches: list[pa.RecordBatch]) -> Piece:
    table = pa.Table.from_batches(batches).combine_chunks().replace_schema_metadata(None)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return Piece("arrow", sink.getvalue().to_pybytes())


def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    """Undoes what a columnar type does to JSON. A struct has every row's keys, so its nulls mean absent."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return loads
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        restore = _restorer(kind.value_type)
        return lambda value: [None if item is None else restore(item) for item in value]
    return lambda value: value
