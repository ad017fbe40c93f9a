"""Reads the tokenized passages and the known positives that the `passages` stage stored."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace.plugins.retrieval.records import Frame
from headrace.plugins.retrieval.tokenizer import TokenizedText
from headrace.shards.shard import Shard
from headrace.store import Store


class PassageIndex:
    """Looks up one source's passages by key, with a binary search. A chunk is opened on first use.

    `tables` is the source's entry in the manifest. passages.py describes the tables.
    """

    def __init__(self, store: Store, tables: Mapping[str, list[str]]) -> None:
        self._store = store
        self._tables = tables
        self._index = Shard(store, tables["index"][0])
        self._keys = self._index.column("key")
        self._chunk_of = self._index.column("chunk")
        self._row_of = self._index.column("row")
        self._chunks: dict[int, Shard] = {}

    def get(self, keys: Sequence[int] | NDArray[np.uint64], frame: Frame) -> list[TokenizedText]:
        """Return the passages that have these text keys, as they were tokenized in `frame`."""
        indices = self._locate(np.array(keys, np.uint64) ^ np.uint64(frame.key))
        texts = []
        for number, row in zip(self._chunk_of[indices].tolist(), self._row_of[indices].tolist(), strict=True):
            if number not in self._chunks:
                self._chunks[number] = Shard(self._store, self._tables["passages"][number])
            chunk = self._chunks[number]
            texts.append(
                TokenizedText(chunk.tokens("input_ids", row), frame.before, chunk.value("text", row))
            )
        return texts

    def sum_column(self, column: Literal["length", "truncated"], framed_keys: NDArray[np.uint64]) -> int:
        """Return how many tokens these passages have, or how many of them were truncated."""
        return int(self._index.column(column)[self._locate(framed_keys)].sum())

    def positives_of(self, query_key: int) -> NDArray[np.uint64]:
        """Return the text keys of a query's known positives in this source."""
        queries, passages = self._positives
        key = np.uint64(query_key)
        return passages[np.searchsorted(queries, key) : np.searchsorted(queries, key, side="right")]

    @cached_property
    def _positives(self) -> tuple[NDArray[Any], NDArray[Any]]:
        table = Shard(self._store, self._tables["positives"][0])
        return table.column("query"), table.column("passage")

    def _locate(self, framed_keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        """Return the row of the index that has each key."""
        indices = np.searchsorted(self._keys, framed_keys)
        assert np.array_equal(self._keys[indices], framed_keys), "a group names a passage that is not stored"
        return indices
