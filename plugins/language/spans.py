"""Joins many short spans of several arrays in one call, without a Python loop over them.

A span is written as one of Arrow's binary views. Casting those to a binary array copies them end to end.
https://arrow.apache.org/docs/format/Columnar.html#variable-size-binary-view-layout has the layout.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Views = NDArray[np.int32]
"""For each span, its bytes and then either their values, or the first four, its array and its offset."""

_INLINE_BYTES = 12


def make_views(values: NDArray[Any], starts: NDArray[Any], lengths: NDArray[Any], array_number: int) -> Views:
    """Return the views `[spans, 4]` of spans of `values`, which `join_views` finds under that number."""
    starts, sizes = starts * values.itemsize, lengths * values.itemsize
    places = np.arange(_INLINE_BYTES)
    heads = values.view(np.uint8).take(starts[:, None] + places, mode="clip") * (places < sizes[:, None])
    views = np.column_stack([sizes.astype(np.int32), heads.view(np.int32)])
    is_long = sizes > _INLINE_BYTES
    views[is_long, 2], views[is_long, 3] = array_number, starts[is_long]
    return views


def renumber_arrays(views: Views, first_number: int) -> Views:
    """Change views in place, for arrays that now follow `first_number` others."""
    views[:, 2] += np.int32(first_number) * (views[:, 0] > _INLINE_BYTES)
    return views


def join_views(views: Views, arrays: Sequence[pa.Buffer], dtype: DTypeLike) -> NDArray[Any]:
    """Return the values of the spans, end to end."""
    spans = pa.Array.from_buffers(pa.binary_view(), len(views), [None, pa.py_buffer(views), *arrays])
    return np.frombuffer(spans.cast(pa.large_binary()).buffers()[2], dtype)
