"""Shards: Arrow IPC files with one row for each sample. docs/reference/formats.md lists the columns."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.store import Store
from headrace.store.versions import check_format

FORMAT = 1
_FORMAT_KEY = b"headrace.format"


def put_table(store: Store, table: pa.Table) -> str:
    """Store a table as an Arrow file that `Shard` can open, and return its name."""
    table = table.combine_chunks().replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return store.put(memoryview(sink.getvalue()).cast("B"))


def to_narrowest_dtype(values: NDArray[Any]) -> NDArray[Any]:
    """Cast non-negative integers to the smallest unsigned dtype that holds them all."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))), copy=False)


def build_list_column(values: NDArray[Any], offsets: NDArray[np.int64]) -> pa.Array:
    """Build a list column from all samples' concatenated values and their `samples + 1` offsets."""
    return pa.LargeListArray.from_arrays(from_numpy(offsets), from_numpy(values))


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Wrap a one-dimensional array of numbers as an Arrow array, without a copy if it is contiguous."""
    # `pa.array` would import pandas where it is installed, at half a second for each worker.
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(array: pa.Array) -> NDArray[Any]:
    """View an Arrow array of integers or floats as a NumPy array, without a copy. It must have no nulls."""
    if pa.types.is_floating(array.type):
        dtype_kind = "f"
    elif pa.types.is_signed_integer(array.type):
        dtype_kind = "i"
    else:
        dtype_kind = "u"
    dtype = np.dtype(f"{dtype_kind}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


class Shard:
    """The tokenized samples of one part: a memory-mapped Arrow table, verified when it is opened.

    The columns are those that `Kind.tokenize` returned, plus `record` and `record_id`. A shard also holds
    samples that were later held out or dropped, so read only those that a `Row` names:

        for shard, index in row.samples:
            input_ids = shard.tokens("input_ids", index)

    `column` and `tokens` return read-only views of the file, in the stored dtype, so copy an array before
    you change it. They need integers or floats without nulls, and `value` reads any type. An unknown column
    raises `KeyError`.

    `column`, `tokens` and `value` are stable for plugins. The constructor and the other members may change.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        """The shard's name in the store."""
        self.table = pa.ipc.open_file(store.get(name)).read_all()
        """All of its columns, as a `pyarrow.Table`."""
        version = (self.table.schema.metadata or {}).get(_FORMAT_KEY, b"0")
        check_format(str(store.path(name)), int(version), FORMAT)
        self._column_names = set(self.table.column_names)
        self._arrays: dict[str, pa.Array] = {}
        self._flat_columns: dict[str, tuple[NDArray[Any], memoryview]] = {}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def column(self, name: str) -> NDArray[Any]:
        """Return a column that has one number for each sample, shape `[samples]`."""
        return to_numpy(self._get_array(name))

    def tokens(self, name: str, index: int) -> NDArray[Any]:
        """Return one sample's values in a column of lists of numbers, such as `input_ids`, shape `[n]`."""
        values, offsets = self._flat_columns.get(name) or self.flat(name)
        return values[offsets[index] : offsets[index + 1]]

    def flat(self, name: str) -> tuple[NDArray[Any], memoryview]:
        """Return a list column as all samples' concatenated values, and their `samples + 1` offsets."""
        if name not in self._flat_columns:
            array = self._get_array(name)
            self._flat_columns[name] = to_numpy(array.values), to_numpy(array.offsets).data
        return self._flat_columns[name]

    def identities(self) -> NDArray[np.uint64]:
        """Return the first 64 bits of each sample's `record_id`, shape `[samples]`."""
        array = self._get_array("record_id")
        return np.frombuffer(array.buffers()[1] or b"", "<u8", 2 * len(array), 16 * array.offset)[::2]

    def strings(self, name: str, index: int) -> list[str]:
        """Return one sample's values in a column of lists of strings, or none if there is no such column."""
        return self.value(name, index) if name in self._column_names else []

    def value(self, name: str, index: int) -> Any:
        """Return one sample's value in a column of any type, copied into Python objects."""
        return self._get_array(name)[index].as_py()

    def _get_array(self, name: str) -> pa.Array:
        """Return a column as one array. `put_table` wrote it as one chunk, or none if it has no rows."""
        if name not in self._arrays:
            column = self.table.column(name)
            self._arrays[name] = column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
        return self._arrays[name]
