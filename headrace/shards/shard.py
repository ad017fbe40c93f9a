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
    table = table.combine_chunks().replace_schema_metadata({_FORMAT_KEY: str(FORMAT)})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return store.put(memoryview(sink.getvalue()).cast("B"))


def to_narrowest_dtype(values: NDArray[Any]) -> NDArray[Any]:
    """The non-negative integers `values`, in the smallest type that holds them all."""
    return values.astype(np.min_scalar_type(int(values.max(initial=0))), copy=False)


def token_column(values: NDArray[Any], offsets: NDArray[np.int64]) -> pa.Array:
    """A per-token column, from all samples' values joined and the n + 1 offsets between them."""
    return pa.LargeListArray.from_arrays(from_numpy(offsets), from_numpy(values))


def from_numpy(values: NDArray[Any]) -> pa.Array:
    # `pa.array` would import pandas where it is installed, at half a second for each worker.
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(array: pa.Array) -> NDArray[Any]:
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


class Shard:
    """A verified, memory-mapped table. Nothing is copied until a batch is built."""

    def __init__(self, store: Store, name: str) -> None:
        self.name = name
        self.table = pa.ipc.open_file(store.get(name)).read_all()
        found = (self.table.schema.metadata or {}).get(_FORMAT_KEY, b"0")
        check_format(str(store.path(name)), int(found), FORMAT)
        self._names = set(self.table.column_names)
        self._arrays: dict[str, pa.Array] = {}
        self._lists: dict[str, tuple[NDArray[Any], memoryview]] = {}

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def column(self, name: str) -> NDArray[Any]:
        """A column with one number for each sample."""
        return to_numpy(self._array(name))

    def tokens(self, name: str, index: int) -> NDArray[Any]:
        """One sample's values in a per-token column."""
        values, offsets = self._lists.get(name) or self.flat(name)
        return values[offsets[index] : offsets[index + 1]]

    def flat(self, name: str) -> tuple[NDArray[Any], memoryview]:
        """A per-token column: all samples' values, and the n + 1 offsets between them."""
        if name not in self._lists:
            array = self._array(name)
            self._lists[name] = to_numpy(array.values), to_numpy(array.offsets).data
        return self._lists[name]

    def strings(self, name: str, index: int) -> list[str]:
        """One sample's values in a column of lists of strings. A shard may lack the column."""
        return self.value(name, index) if name in self._names else []

    def value(self, name: str, index: int) -> Any:
        """One sample's value in any column."""
        return self._array(name)[index].as_py()

    def _array(self, name: str) -> pa.Array:
        if name not in self._arrays:
            column = self.table.column(name)
            self._arrays[name] = column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
        return self._arrays[name]
