"""A judged collection's distinct documents, by key. Their texts stay in the store's mapped files."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from headrace.shards import Shard
from headrace.store import Store


class Corpus(Mapping[int, str]):
    def __init__(self, store: Store, names: Sequence[str]) -> None:
        self._shards = [Shard(store, name) for name in names]
        self._starts = np.cumsum([0, *map(len, self._shards)])
        keys = np.concatenate([np.empty(0, np.uint64), *(shard.column("key") for shard in self._shards)])
        self._keys, self._places = np.unique(keys, return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[int]:
        return (key for key, _ in self.in_order())

    def __getitem__(self, key: int) -> str:
        found = int(self._keys.searchsorted(np.uint64(key)))
        if found == len(self._keys) or self._keys[found] != key:
            raise KeyError(key)
        number = int(self._starts.searchsorted(self._places[found], side="right")) - 1
        return str(self._shards[number].value("text", self._places[found] - self._starts[number]))

    def in_order(self) -> Iterator[tuple[int, str]]:
        """As `items`, a shard at a time."""
        first = np.zeros(self._starts[-1], bool)
        first[self._places] = True
        for shard, start in zip(self._shards, self._starts, strict=False):
            table = shard.table.filter(first[start : start + len(shard)])
            yield from zip(table["key"].to_pylist(), table["text"].to_pylist(), strict=True)
