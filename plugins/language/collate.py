"""The collator that builds a `LanguageBatch` from the packed rows of a plan."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from headrace.plans.batch import BulkCollator, StepRows
from headrace.plans.plan import Row
from headrace.plugins.language.batch import IGNORE_INDEX, LanguageBatch
from headrace.plugins.language.sequences import concat_ranges
from headrace.plugins.language.spans import Views, join_views, make_views, renumber_arrays
from headrace.shards.groups import GroupReader
from headrace.store import Store

_TOKENS_AT_ONCE = 1 << 20
_NO_SAMPLES = np.empty(0, np.intp)


class _Slots:
    """Numbers the samples of some rows in order, with one more slot at the end of each row for padding."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.groups: list[tuple[GroupReader, NDArray[np.int64], NDArray[np.intp]]] = []
        """Each group with its slots, and the samples that fill them."""
        indices = [_NO_SAMPLES if row.sample_indices is None else row.sample_indices for row in rows]
        counts = np.array(list(map(len, indices)), np.int64)
        self.offsets = np.concatenate([[0], np.cumsum(counts + 1)])
        """Row i has the slots from `offsets[i]` up to `offsets[i + 1]`."""
        samples = np.concatenate([_NO_SAMPLES, *indices])
        slots = concat_ranges(self.offsets[:-1], counts)
        row_groups = [row.group for row in rows]
        for group in filter(None, dict.fromkeys(row_groups)):
            is_member = np.repeat([each is group for each in row_groups], counts)
            self.groups.append((group, slots[is_member], samples[is_member]))

    def read_index(self, name: str) -> NDArray[np.int64]:
        """Return each slot's entry in its group's `lengths` or `targets`. That of the padding is 0."""
        values = np.zeros(self.offsets[-1], np.int64)
        for group, slots, samples in self.groups:
            values[slots] = getattr(group, name)[samples]
        return values


class _GroupColumn:
    """Where one group's samples lie in a column of its shards, which open on first use.

    It keeps no reference to the group, so that it can be the group's value in a `WeakKeyDictionary`.
    """

    def __init__(self, group: GroupReader) -> None:
        self.views: Views = np.zeros((len(group.lengths), 4), np.int32)
        self.arrays: dict[int, pa.Buffer] = {}
        """By shard, in the order of opening."""

    def add_shard(self, group: GroupReader, number: int, values: NDArray[Any], offsets: memoryview) -> None:
        samples = slice(*np.searchsorted(group.shard_of, [number, number + 1]))
        starts = np.asarray(offsets)[group.row_of[samples]]
        self.views[samples] = make_views(values, starts, group.lengths[samples], len(self.arrays))
        self.arrays[number] = pa.py_buffer(values)


class _Prefixes:
    """The views of an array's first 0, 1, 2 and more values."""

    def __init__(self, values: NDArray[Any]) -> None:
        lengths = np.arange(len(values) + 1)
        self.dtype, self.array = values.dtype, pa.py_buffer(values)
        self.views = make_views(values, lengths * 0, lengths, 0)


class _Column:
    """Reads a column of token values for whole rows, in the narrowest dtype that its shards so far allow."""

    def __init__(self, name: str, padding: NDArray[Any]) -> None:
        self._name, self._padding_values = name, padding
        self._padding = _Prefixes(padding)
        self._groups: WeakKeyDictionary[GroupReader, _GroupColumn] = WeakKeyDictionary()
        self.has_images = False
        """Whether a shard so far has had images."""

    def read(self, slots: _Slots, padding: NDArray[np.int64]) -> NDArray[Any]:
        """Return the rows end to end, given the length of each one's padding."""
        while not all(self._open_shards(group, samples) for group, _, samples in slots.groups):
            self._groups.clear()
        views, arrays = np.empty((slots.offsets[-1], 4), np.int32), [self._padding.array]
        views[slots.offsets[1:] - 1] = self._padding.views[padding]
        for group, places, samples in slots.groups:
            column = self._groups[group]
            views[places] = renumber_arrays(column.views.take(samples, axis=0), len(arrays))
            arrays += column.arrays.values()
        return join_views(views, arrays, self._padding.dtype)

    def _open_shards(self, group: GroupReader, samples: NDArray[np.intp]) -> bool:
        """Open the shards of these samples. If one needs a wider dtype, take that and return False."""
        column = self._groups.get(group) or self._groups.setdefault(group, _GroupColumn(group))
        if len(column.arrays) == len(group.group.shards):
            return True
        group.prefetch()
        for number in set(group.shard_of[samples].tolist()).difference(column.arrays):
            values, offsets = group.shard(number).flat(self._name)
            self.has_images |= "images" in group.shard(number).table.column_names
            if (dtype := np.promote_types(values.dtype, self._padding.dtype)) != self._padding.dtype:
                self._padding = _Prefixes(self._padding_values.astype(dtype))
                return False
            column.add_shard(group, number, values.astype(dtype, copy=False), offsets)
        return True


class PackedCollator(BulkCollator):
    """Builds a `LanguageBatch`: each row holds its samples end to end, padded to `seq_len`.

    For speed, the samples of many steps are joined in the narrow dtypes that shards store. Each step is
    widened only when it is asked for, into tensors of its own.
    """

    def __init__(self, store: Store, seq_len: int, pad_token_id: int) -> None:
        self._store = store
        self._seq_len = seq_len
        self.rows_at_once = _TOKENS_AT_ONCE // seq_len
        self._ids = _Column("input_ids", np.full(seq_len, pad_token_id, np.min_scalar_type(pad_token_id)))
        self._weights = _Column("loss_weights", np.zeros(seq_len, np.uint8))
        self._positions = _Prefixes(np.arange(seq_len, dtype=np.min_scalar_type(seq_len)))

    def collate_steps(self, steps: Sequence[StepRows]) -> Iterator[LanguageBatch]:
        """Yield the batch of this rank's rows for each step. Those of all ranks only give the denominator."""
        rows = [row for local_rows, _ in steps for row in local_rows]
        slots, shape = _Slots(rows), (len(rows), self._seq_len)
        lengths = slots.read_index("lengths")
        padding = lengths[slots.offsets[1:] - 1] = self._seq_len - np.add.reduceat(
            lengths, slots.offsets[:-1]
        )
        ids, weights = (column.read(slots, padding).reshape(shape) for column in (self._ids, self._weights))
        # Positions restart in the padding too, so code that finds samples by their positions keeps it apart.
        prefixes = self._positions
        positions = join_views(prefixes.views.take(lengths, axis=0), [prefixes.array], prefixes.dtype)
        positions = positions.reshape(shape)
        all_lengths = lengths.tolist()
        row_lengths = [all_lengths[start : end - 1] for start, end in pairwise(slots.offsets.tolist())]

        # The labels are where(weights, ids, IGNORE_INDEX). Less that constant, they are a narrow product.
        is_narrow = ids.itemsize == 2 and ids.max() <= np.iinfo(np.uint16).max + IGNORE_INDEX
        shifted_labels = np.add(ids, -IGNORE_INDEX, dtype=np.uint16 if is_narrow else np.uint32)
        shifted_labels *= weights != 0

        is_alone = all(local_rows == global_rows for local_rows, global_rows in steps)
        all_rows = [global_rows for _, global_rows in steps]
        all_slots = slots if is_alone else _Slots([row for each in all_rows for row in each])
        bounds = pairwise([0, *accumulate(len(local_rows) for local_rows, _ in steps)])
        for (start, end), targets in zip(bounds, _count_targets(all_slots, all_rows), strict=True):
            labels = shifted_labels[start:end].astype(np.int64)
            labels += IGNORE_INDEX
            if self._ids.has_images:
                images = list(map(self._image_files, rows[start:end]))
            else:
                images = [[[] for _ in each] for each in row_lengths[start:end]]
            yield {
                "input_ids": torch.from_numpy(ids[start:end].astype(np.int64)),
                "position_ids": torch.from_numpy(positions[start:end].astype(np.int64)),
                "labels": torch.from_numpy(labels),
                "loss_weights": torch.from_numpy(weights[start:end].astype(np.float32)),
                "denominator": max(targets, 1),  # a step of fillers gives no NaN
                "lengths": row_lengths[start:end],
                "images": images,
                "source": [row.source for row in rows[start:end]],
            }

    def _image_files(self, row: Row) -> list[list[Path]]:
        return [
            list(map(self._store.local_path, shard.strings("images", index))) for shard, index in row.samples
        ]


def _count_targets(slots: _Slots, steps: Sequence[Sequence[Row]]) -> list[int]:
    """Return the trained tokens in the rows of each step. `slots` are those of all these rows."""
    totals = np.concatenate([[0], np.cumsum(slots.read_index("targets"))])
    first_rows = [0, *accumulate(map(len, steps))]
    counts: list[int] = np.diff(totals[slots.offsets[first_rows]]).tolist()
    return counts
