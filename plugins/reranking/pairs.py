"""Joins the token ids of a query and a passage as the model's tokenizer would join their texts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plugins.retrieval.tokenizer import TokenizedText


class Pair(NamedTuple):
    ids: NDArray[np.int64]
    types: NDArray[np.int64]
    """The segment that each token belongs to."""


class PairEncoder:
    """Learns a tokenizer's special tokens and segments for a pair from one example."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        single, pair = backend.encode("a").sequence_ids, backend.encode("a", "b")
        self._inner = slice(single.index(0), -single[::-1].index(0) or None)
        owners = pair.sequence_ids
        starts = [owners.index(text) for text in (0, 1)]
        ends = [len(owners) - owners[::-1].index(text) for text in (0, 1)]
        gaps = slice(starts[0]), slice(ends[0], starts[1]), slice(ends[1], None)
        self._special = [
            Pair(np.array(pair.ids[gap], np.int64), np.array(pair.type_ids[gap], np.int64)) for gap in gaps
        ]
        self._types = [pair.type_ids[start] for start in starts]
        self._room = max_length - owners.count(None)
        if self._room < 2:
            raise JobError(f"seq_len: {max_length} leaves no room beside the special tokens of a pair.")

    def encode(self, query: TokenizedText, passage: TokenizedText) -> Pair:
        """Return the pair, with the longer text truncated first if both do not fit."""
        texts = query.ids[self._inner], passage.ids[self._inner]
        shorter = int(len(texts[0]) > len(texts[1]))
        lengths = [0, 0]
        lengths[shorter] = min(len(texts[shorter]), self._room // 2)
        lengths[1 - shorter] = self._room - lengths[shorter]
        first, second = (
            Pair(ids[:length], np.full(min(len(ids), length), segment))
            for ids, length, segment in zip(texts, lengths, self._types, strict=True)
        )
        before, between, after = self._special
        parts = zip(before, first, between, second, after, strict=True)
        return Pair(*(np.concatenate(arrays, dtype=np.int64) for arrays in parts))
