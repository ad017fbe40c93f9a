"""What the records of a part say, as a hash for each word."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.shards.shard import Shard, put_table, token_column
from headrace.store import Store

OVERLAP_WORDS = 13

Hashes = NDArray[np.uint64]

# Thai, Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class WordHashes:
    words: NDArray[np.uint32]
    counts: NDArray[np.int64]
    """For each record of the ledger, its words."""

    @classmethod
    def of(cls, texts: Sequence[str]) -> "WordHashes":
        """Letter case, punctuation and spacing do not count."""
        words = map(_words, texts)
        return cls.joined([np.fromiter(map(crc32, map(str.encode, each)), np.uint32) for each in words])

    @classmethod
    def joined(cls, records: Sequence[NDArray[Any]]) -> "WordHashes":
        return cls(
            np.concatenate([np.empty(0, np.uint32), *records]), np.array(list(map(len, records)), np.int64)
        )

    @classmethod
    def load(cls, store: Store, name: str) -> "WordHashes":
        words, offsets = Shard(store, name).flat("words")
        return cls(words, np.diff(offsets))

    def save(self, store: Store, **columns: pa.Array) -> str:
        return put_table(store, pa.table({"words": token_column(self.words, self.offsets), **columns}))

    @property
    def offsets(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self.counts)]).astype(np.int64)

    @property
    def owners(self) -> NDArray[np.int64]:
        """For each word, its record."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def apart(self) -> list[NDArray[np.uint32]]:
        return np.split(self.words, self.offsets[1:])[:-1]

    def grams(self, size: int) -> tuple[Hashes, NDArray[np.intp]]:
        """A hash of each run of `size` words within one record, and the place of its first word."""
        owners, count = self.owners, max(len(self.words) - size + 1, 0)
        hashes = np.zeros(count, np.uint64)
        for shift in range(size):
            hashes += self.words[shift : shift + count]
            hashes *= _MULTIPLIER
        starts = np.flatnonzero(owners[:count] == owners[size - 1 :])
        return hashes[starts] ^ hashes[starts] >> np.uint64(32), starts


def look_up(hashes: Hashes, known: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The places of those hashes that the sorted `known` has, and their places there."""
    if not len(known):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    order = np.argsort(hashes)  # a search in order spares the cache
    there = np.empty(len(hashes), np.intp)
    there[order] = np.searchsorted(known, hashes[order]).clip(max=len(known) - 1)
    found = np.flatnonzero(known[there] == hashes)
    return found, there[found]


def _words(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _any_word().findall(unicodedata.normalize("NFKC", text).casefold())


@cache
def _any_word() -> re.Pattern[str]:
    """`\\w` lacks combining marks, which are the vowels of Indic scripts."""
    marks = "".join(each for each in map(chr, range(0x2000)) if unicodedata.category(each) in ("Mn", "Mc"))
    return re.compile(f"[{_UNSPACED}]|(?:(?![{_UNSPACED}])(?:[^\\W_]|[{marks}]))+")
