"""The documents of a collection, looked up by the hash of their text."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from headrace.shards import Shard
from headrace.store import Store

PLACE_COLUMN = "place"
"""Only a corpus that was cut from documents has it. Several of its passages then share an `id`."""


class Corpus(Mapping[int, str]):
    """Maps `text_key(text)` to the text, for each distinct document in the tables of a `corpus`.

    Only the keys are held in memory. The texts stay in the store's memory-mapped files.
    """

    def __init__(self, store: Store, digests: Sequence[str]) -> None:
        self._shards = [Shard(store, digest) for digest in digests]
        self._shard_starts = np.cumsum([0, *map(len, self._shards)])
        keys = np.concatenate([np.empty(0, np.uint64), *(shard.column("key") for shard in self._shards)])
        # The sorted keys, and the first row that has each, counted over all shards.
        self._keys, self._rows = np.unique(keys, return_index=True)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[int]:
        return (key for key, _ in self.scan())

    def __getitem__(self, key: int) -> str:
        index = int(self._keys.searchsorted(np.uint64(key)))
        if index == len(self._keys) or self._keys[index] != key:
            raise KeyError(key)
        row = self._rows[index]
        shard = int(self._shard_starts.searchsorted(row, side="right")) - 1
        return str(self._shards[shard].value("text", row - self._shard_starts[shard]))

    def scan(self) -> Iterator[tuple[int, str]]:
        """Yield each distinct document's key and text, in corpus order.

        This equals `items`, but reads a shard at a time and does not look up every key.
        """
        is_first = np.zeros(self._shard_starts[-1], bool)
        is_first[self._rows] = True
        for shard, start in zip(self._shards, self._shard_starts, strict=False):
            table = shard.table.filter(is_first[start : start + len(shard)])
            yield from zip(table["key"].to_pylist(), table["text"].to_pylist(), strict=True)
