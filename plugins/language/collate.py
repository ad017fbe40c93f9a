"""Builds a batch of packed rows."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.plans.batch import Batch
from headrace.plans.plan import Row
from headrace.shards.groups import OpenGroup
from headrace.store import Store

IGNORED = -100

Runs = list[memoryview]


class _Tokens:
    """The ids and weights of a group's samples. A shard is opened when a sample of it is first asked for."""

    def __init__(self, group: OpenGroup) -> None:
        self._spans = np.full((len(group.lengths), 3), -1, np.int64)  # shard, start, end
        self._ids: dict[int, memoryview] = {}
        self._weights: dict[int, memoryview] = {}
        self.formats: set[tuple[str, str]] = set()
        self.has_images = False

    def of(self, group: OpenGroup, samples: NDArray[np.intp]) -> tuple[Runs, Runs]:
        spans, ids, weights = self._spans.take(samples, axis=0).tolist(), self._ids, self._weights
        try:
            return [ids[n][a:b] for n, a, b in spans], [weights[n][a:b] for n, a, b in spans]
        except KeyError:
            group.fetch()
            for number in set(group.shard_of[samples].tolist()).difference(ids):
                self._open(group, number)
            return self.of(group, samples)

    def _open(self, group: OpenGroup, number: int) -> None:
        shard, own = group.shard(number), slice(*np.searchsorted(group.shard_of, [number, number + 1]))
        (ids, offsets), (weights, _) = shard.flat("input_ids"), shard.flat("loss_weights")
        starts = np.asarray(offsets)[group.row_of[own]]
        self._spans[own] = np.column_stack([group.shard_of[own], starts, starts + group.lengths[own]])
        self._ids[number], self._weights[number] = ids.data, weights.data
        self.formats.add((ids.data.format, weights.data.format))
        self.has_images |= "images" in shard.table.column_names


class Collate:
    """Samples are joined as bytes, in their narrow types, and then widened in one pass."""

    def __init__(self, store: Store, seq_len: int, pad: int) -> None:
        self._store, self._seq_len = store, seq_len
        self._tokens: WeakKeyDictionary[OpenGroup, _Tokens] = WeakKeyDictionary()
        self._pad_ids = np.full(seq_len, pad, np.promote_types(np.min_scalar_type(pad), np.uint16)).data
        self._pad_weights = np.zeros(seq_len, np.uint8).data
        counting = np.arange(seq_len, dtype=np.min_scalar_type(seq_len)).data
        self._counting = cache(lambda length: counting[:length])

    def __call__(self, mine: Sequence[Row], step: Sequence[Row]) -> Batch:
        ids: Runs = []
        weights: Runs = []
        formats, has_images = {(self._pad_ids.format, self._pad_weights.format)}, False
        for group, rows in groupby(mine, attrgetter("group")):
            if group is not None:
                tokens = self._tokens.get(group) or self._tokens.setdefault(group, _Tokens(group))
                own = tokens.of(group, np.concatenate([row.members for row in rows]))
                ids, weights = ids + own[0], weights + own[1]
                formats, has_images = formats | tokens.formats, has_images or tokens.has_images

        lengths, end = [], 0
        for row in mine:
            start, end = end, end + (0 if row.members is None else len(row.members))
            lengths.append(list(map(len, ids[start:end])))
            if room := self._seq_len - sum(lengths[-1]):
                ids.insert(end, self._pad_ids[:room])
                weights.insert(end, self._pad_weights[:room])
                end += 1

        narrow_ids, narrow_weights = (self._joined(each, len(formats) == 1) for each in (ids, weights))
        # Padding restarts at 0 too, so whatever finds samples by their positions keeps it apart.
        positions = self._joined(list(map(self._counting, map(len, ids))), True)
        labels = narrow_ids.astype(np.int32)
        labels -= IGNORED
        labels *= narrow_weights.astype(bool)
        labels += IGNORED
        return {
            "input_ids": torch.from_numpy(narrow_ids.astype(np.int64)),
            "position_ids": torch.from_numpy(positions.astype(np.int64)),
            "labels": torch.from_numpy(labels.astype(np.int64)),
            "loss_weights": torch.from_numpy(narrow_weights.astype(np.float32)),
            "denominator": max(sum(row.targets for row in step), 1),  # so that a step of fillers gives no NaN
            "lengths": lengths,
            "images": list(map(self._images, mine)) if has_images else [[[] for _ in row] for row in lengths],
            "source": [row.source for row in mine],
        }

    def _images(self, row: Row) -> list[list[Any]]:
        return [list(map(self._store.file, shard.strings("images", n))) for shard, n in row.samples]

    def _joined(self, runs: Runs, alike: bool) -> NDArray[Any]:
        joined = np.frombuffer(b"".join(runs), runs[0].format) if alike else np.concatenate(runs)
        return joined.reshape(-1, self._seq_len)
