"""Parquet files, and Arrow IPC files such as those of `save_to_disk`. A piece is an Arrow IPC stream."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from json import loads
from typing import IO, Any

import pyarrow as pa

from headrace.errors import JobError
from headrace.plugin import Notes, Origin, Piece
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, check_record_size, open_bytes, unpacked_size_error
from headrace.shards.parts import PART_BYTES

_BATCH_ROWS = 64


def cut_parquet(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut a Parquet file into pieces, unless its metadata shows that it exceeds `max_unpacked_bytes`."""
    import pyarrow.parquet

    with _open(file, "Parquet") as stream:
        table = pyarrow.parquet.ParquetFile(stream)
        sizes = (table.metadata.row_group(n).total_byte_size for n in range(table.num_row_groups))
        if sum(sizes) > settings.max_unpacked_bytes:
            raise unpacked_size_error(file.name, settings.max_unpacked_bytes)
        yield from _to_pieces(file, table.iter_batches(_BATCH_ROWS), settings)


def cut_arrow(file: File, settings: FileSettings, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
    """Cut an Arrow IPC file, in the streaming or the random-access format, into pieces."""
    with _open(file, "Arrow") as stream:
        is_stream = stream.read(6) != b"ARROW1"
        stream.seek(0)
        batches = (
            pa.ipc.open_stream(stream) if is_stream else pa.ipc.open_file(stream).read_all().to_batches()
        )
        slices = (
            batch.slice(start, _BATCH_ROWS)
            for batch in batches
            for start in range(0, len(batch), _BATCH_ROWS)
        )
        yield from _to_pieces(file, slices, settings)


def read(data: bytes) -> Iterator[tuple[int, object]]:
    """Yield each row of a piece as a dictionary, after its index."""
    table = pa.ipc.open_stream(data).read_all()
    to_json = _make_json_converter(pa.struct(list(table.schema)))
    return enumerate(map(to_json, table.to_pylist(maps_as_pydicts="lossy")))


@contextmanager
def _open(file: File, format_name: str) -> Iterator[IO[bytes]]:
    """Open a file, and turn an Arrow error within the `with` block into a `JobError`."""
    with open_bytes(file) as stream:
        try:
            yield stream
        except pa.ArrowException as error:
            raise JobError(f"{file.name} is not a valid {format_name} file: {error}") from None


def _to_pieces(
    file: File, batches: Iterable[pa.RecordBatch], settings: FileSettings
) -> Iterator[tuple[Origin, Piece]]:
    """Group record batches into pieces of about `PART_BYTES`, and check the size of each row."""
    first_row = 1
    size = 0
    buffer: list[pa.RecordBatch] = []
    for batch in batches:
        if batch.nbytes > settings.max_record_bytes:
            batch_start = first_row + sum(map(len, buffer))
            for row in range(len(batch)):
                check_record_size(f"{file.name}#{batch_start + row}", batch.slice(row, 1).nbytes, settings)
        buffer.append(batch)
        size += batch.nbytes
        if size >= PART_BYTES:
            yield Origin(file.name, first_row, "row"), _serialize(buffer)
            first_row += sum(map(len, buffer))
            buffer = []
            size = 0
    if buffer:
        yield Origin(file.name, first_row, "row"), _serialize(buffer)


def _serialize(batches: list[pa.RecordBatch]) -> Piece:
    """Write batches as one piece, without the schema's metadata, so that equal rows give equal bytes."""
    table = pa.Table.from_batches(batches).combine_chunks().replace_schema_metadata(None)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return Piece("arrow", sink.getvalue().to_pybytes())


def _make_json_converter(arrow_type: pa.DataType) -> Callable[[Any], Any]:
    """Return a function that turns a value of this Arrow type back into the JSON value that it stores.

    A struct column gives each row the keys of all rows, so a null field is taken to be absent.
    """
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return loads
    if pa.types.is_struct(arrow_type):
        fields = {field.name: _make_json_converter(field.type) for field in arrow_type}
        return lambda value: {key: fields[key](item) for key, item in value.items() if item is not None}
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        to_json = _make_json_converter(arrow_type.value_type)
        return lambda value: [None if item is None else to_json(item) for item in value]
    return lambda value: value
