"""A cache of what a model gave for some content, so that a grown corpus embeds only its new documents."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace import progress
from headrace.errors import CorruptFileError
from headrace.shards.shard import Shard, from_numpy, put_table, to_numpy, token_column
from headrace.store import Store
from headrace.store.hashing import digest_value
from headrace.store.paths import sorted_glob, touch, write_file

_SAVE_EVERY = 1024

Compute = Callable[[list[list[int]]], Iterable[NDArray[Any]]]
"""Yields the vectors for each run of places."""


class VectorCache:
    """Vectors lie in the store in segments, and a folder for each model lists them."""

    def __init__(self, store: Store, *model: object) -> None:
        self._store = store
        self._folder = store.root / "vectors" / digest_value(*model)
        touch(self._folder)
        self._segments: list[NDArray[np.float32]] = []
        self._places: dict[int, tuple[int, int]] = {}
        for marker in sorted_glob(self._folder, "[!.]*"):
            try:
                self._add(marker.name)
            except CorruptFileError:
                marker.unlink(missing_ok=True)

    def get(self, keys: Sequence[int], compute: Compute, label: str) -> NDArray[np.float32]:
        """`compute` gets the places of the new `keys`. An interruption loses only the last few."""
        missing = list({key: place for place, key in enumerate(keys) if key not in self._places}.values())
        with progress.bar(label, len(missing), "text") as bar:
            runs = [missing[start : start + _SAVE_EVERY] for start in range(0, len(missing), _SAVE_EVERY)]
            for places, computed in zip(runs, compute(runs), strict=True):
                vectors = computed.astype(np.float32)
                offsets = np.arange(len(places) + 1) * vectors.shape[1]
                names = from_numpy(np.array([keys[place] for place in places], np.uint64))
                name = put_table(
                    self._store, pa.table({"key": names, "vector": token_column(vectors.ravel(), offsets)})
                )
                write_file(self._folder / name, b"")
                self._add(name)
                bar.update(len(places))
        return np.stack(
            [self._segments[segment][row] for segment, row in map(self._places.__getitem__, keys)]
        )

    def _add(self, name: str) -> None:
        shard = Shard(self._store, name)
        number = len(self._segments)
        self._segments.append(to_numpy(shard.table["vector"].chunk(0).values).reshape(len(shard), -1))
        self._places |= {key: (number, row) for row, key in enumerate(shard.column("key").tolist())}
