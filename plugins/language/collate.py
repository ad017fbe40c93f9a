"""The collator that builds a `LanguageBatch` from the packed rows of a plan."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.plans.plan import Row
from headrace.plugins.language.batch import IGNORE_INDEX, LanguageBatch
from headrace.shards.groups import GroupReader
from headrace.store import Store

_Buffers = list[memoryview]


class _TokenReader:
    """Reads the ids and loss weights of one group's samples, without copying. Shards open on first use.

    It keeps no reference to the group, so that it can be the group's value in a `WeakKeyDictionary`.
    """

    def __init__(self, group: GroupReader) -> None:
        self._spans = np.full((len(group.lengths), 3), -1, np.int64)  # shard, start, end; -1 until opened
        self._ids: dict[int, memoryview] = {}
        self._weights: dict[int, memoryview] = {}
        self.formats: set[tuple[str, str]] = set()
        """The buffer formats of the ids and the weights, for each shard that is open."""
        self.has_images = False

    def read(self, group: GroupReader, samples: NDArray[np.intp]) -> tuple[_Buffers, _Buffers]:
        """Return the ids of each of these samples, and the loss weights of each."""
        spans = self._spans.take(samples, axis=0).tolist()
        ids, weights = self._ids, self._weights
        try:
            return (
                [ids[shard][start:end] for shard, start, end in spans],
                [weights[shard][start:end] for shard, start, end in spans],
            )
        except KeyError:  # a shard is not open yet
            group.prefetch()
            for number in set(group.shard_of[samples].tolist()).difference(ids):
                self._open_shard(group, number)
            return self.read(group, samples)

    def _open_shard(self, group: GroupReader, number: int) -> None:
        """Open a shard, and record where each of the group's samples lies in it."""
        shard = group.shard(number)
        samples = slice(*np.searchsorted(group.shard_of, [number, number + 1]))
        ids, offsets = shard.flat("input_ids")
        weights, _ = shard.flat("loss_weights")
        starts = np.asarray(offsets)[group.row_of[samples]]
        ends = starts + group.lengths[samples]
        self._spans[samples] = np.column_stack([group.shard_of[samples], starts, ends])
        self._ids[number] = ids.data
        self._weights[number] = weights.data
        self.formats.add((ids.data.format, weights.data.format))
        self.has_images |= "images" in shard.table.column_names


class PackedCollator:
    """Builds a `LanguageBatch`: each row holds its samples end to end, padded to `seq_len`.

    For speed, samples are joined as bytes in the narrow dtypes that shards store, and widened in one pass.
    """

    def __init__(self, store: Store, seq_len: int, pad_token_id: int) -> None:
        self._store = store
        self._seq_len = seq_len
        self._readers: WeakKeyDictionary[GroupReader, _TokenReader] = WeakKeyDictionary()
        id_dtype = np.promote_types(np.min_scalar_type(pad_token_id), np.uint16)
        self._pad_ids = np.full(seq_len, pad_token_id, id_dtype).data
        self._pad_weights = np.zeros(seq_len, np.uint8).data
        positions = np.arange(seq_len, dtype=np.min_scalar_type(seq_len)).data
        self._positions = cache(lambda length: positions[:length])

    def __call__(self, local_rows: Sequence[Row], global_rows: Sequence[Row]) -> LanguageBatch:
        """Return the batch of this rank's rows. The rows of all ranks only give the denominator."""
        ids: _Buffers = []
        weights: _Buffers = []
        formats = {(self._pad_ids.format, self._pad_weights.format)}
        has_images = False
        for group, rows in groupby(local_rows, attrgetter("group")):
            if group is None:  # fillers
                continue
            reader = self._readers.get(group)
            if reader is None:
                reader = self._readers[group] = _TokenReader(group)
            group_ids, group_weights = reader.read(
                group, np.concatenate([row.sample_indices for row in rows])
            )
            ids += group_ids
            weights += group_weights
            formats |= reader.formats
            has_images |= reader.has_images

        # Insert each row's padding after its last sample.
        lengths = []
        end = 0
        for row in local_rows:
            start = end
            end += 0 if row.sample_indices is None else len(row.sample_indices)
            lengths.append(list(map(len, ids[start:end])))
            if padding := self._seq_len - sum(lengths[-1]):
                ids.insert(end, self._pad_ids[:padding])
                weights.insert(end, self._pad_weights[:padding])
                end += 1

        narrow_ids = self._join(ids, has_one_format=len(formats) == 1)
        narrow_weights = self._join(weights, has_one_format=len(formats) == 1)
        # Positions restart in the padding too, so code that finds samples by their positions keeps it apart.
        positions = self._join(list(map(self._positions, map(len, ids))), has_one_format=True)
        # This is where(weights, ids, IGNORE_INDEX), computed in place.
        labels = narrow_ids.astype(np.int32)
        labels -= IGNORE_INDEX
        labels *= narrow_weights.astype(bool)
        labels += IGNORE_INDEX
        if has_images:
            images = list(map(self._image_files, local_rows))
        else:
            images = [[[] for _ in row_lengths] for row_lengths in lengths]
        return {
            "input_ids": torch.from_numpy(narrow_ids.astype(np.int64)),
            "position_ids": torch.from_numpy(positions.astype(np.int64)),
            "labels": torch.from_numpy(labels.astype(np.int64)),
            "loss_weights": torch.from_numpy(narrow_weights.astype(np.float32)),
            "denominator": max(sum(row.targets for row in global_rows), 1),  # a step of fillers gives no NaN
            "lengths": lengths,
            "images": images,
            "source": [row.source for row in local_rows],
        }

    def _image_files(self, row: Row) -> list[list[Path]]:
        return [
            list(map(self._store.local_path, shard.strings("images", index))) for shard, index in row.samples
        ]

    def _join(self, buffers: _Buffers, *, has_one_format: bool) -> NDArray[Any]:
        """Concatenate buffers into an array `[rows, seq_len]`."""
        if has_one_format:
            return np.frombuffer(b"".join(buffers), buffers[0].format).reshape(-1, self._seq_len)
        return np.concatenate(buffers).reshape(-1, self._seq_len)
