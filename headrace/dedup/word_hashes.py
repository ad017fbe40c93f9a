"""The text of a part's records as one 32-bit hash for each word, from which n-grams are hashed."""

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

from headrace.shards.shard import Shard, build_list_column, put_table
from headrace.store import Store

OVERLAP_WORDS = 13
"""The number of consecutive words that a record must share with test data to count as contaminated."""

Hashes = NDArray[np.uint64]

# Thai, Chinese and Japanese put no spaces between words, so each of their characters counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class WordHashes:
    """The hashed words of some records, as a ragged array. A part's are in the order of its record index."""

    words: NDArray[np.uint32]
    """The CRC-32 of each word, record after record. Shape `[words]`."""
    counts: NDArray[np.int64]
    """The number of words in each record. Shape `[records]`."""

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> "WordHashes":
        """Hash the words of one text for each record, ignoring letter case, punctuation and spacing."""
        return cls.from_records(
            [np.fromiter(map(crc32, map(str.encode, _split_words(text))), np.uint32) for text in texts]
        )

    @classmethod
    def from_records(cls, records: Sequence[NDArray[Any]]) -> "WordHashes":
        """Join one array of word hashes for each record. This is the inverse of `split_records`."""
        words = np.concatenate([np.empty(0, np.uint32), *records])
        return cls(words, np.array(list(map(len, records)), np.int64))

    @classmethod
    def load(cls, store: Store, digest: str) -> "WordHashes":
        words, offsets = Shard(store, digest).flat("words")
        return cls(words, np.diff(offsets))

    def save(self, store: Store, **extra_columns: pa.Array) -> str:
        """Store the words as an Arrow table with one row for each record, and return its digest."""
        return put_table(
            store, pa.table({"words": build_list_column(self.words, self.offsets), **extra_columns})
        )

    @property
    def offsets(self) -> NDArray[np.int64]:
        """Where each record starts in `words`, and where the last one ends. Shape `[records + 1]`."""
        return np.concatenate([[0], np.cumsum(self.counts)]).astype(np.int64)

    @property
    def record_of_word(self) -> NDArray[np.int64]:
        """The number of the record that each word belongs to. Shape `[words]`."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def split_records(self) -> list[NDArray[np.uint32]]:
        """Return one array of word hashes for each record."""
        return np.split(self.words, self.offsets[1:])[:-1]

    def hash_ngrams(self, n: int) -> tuple[Hashes, NDArray[np.intp]]:
        """Return the hash of each n-gram that lies within one record, and the index of its first word."""
        records = self.record_of_word
        num_windows = max(len(self.words) - n + 1, 0)
        hashes = np.zeros(num_windows, np.uint64)
        for shift in range(n):  # a polynomial hash of all windows at once, modulo 2**64
            hashes += self.words[shift : shift + num_windows]
            hashes *= _HASH_MULTIPLIER
        starts = np.flatnonzero(records[:num_windows] == records[n - 1 :])
        return hashes[starts] ^ (hashes[starts] >> np.uint64(32)), starts


def find_in_sorted(queries: Hashes, table: Hashes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of the queries that occur in the sorted `table`, and their positions in it."""
    if not len(table):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    order = np.argsort(queries)  # sorted queries cause fewer CPU cache misses
    positions = np.empty(len(queries), np.intp)
    positions[order] = np.searchsorted(table, queries[order]).clip(max=len(table) - 1)
    hits = np.flatnonzero(table[positions] == queries)
    return hits, positions[hits]


def _split_words(text: str) -> list[str]:
    """Return the words of a text, after Unicode normalisation and case folding."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _compile_unicode_word().findall(unicodedata.normalize("NFKC", text).casefold())


@cache
def _compile_unicode_word() -> re.Pattern[str]:
    """Return the pattern of a word in any script.

    It adds the combining marks, which `\\w` lacks, because they are the vowels of Indic scripts.
    """
    marks = "".join(char for char in map(chr, range(0x2000)) if unicodedata.category(char) in ("Mn", "Mc"))
    return re.compile(f"[{_UNSPACED_SCRIPTS}]|(?:(?![{_UNSPACED_SCRIPTS}])(?:[^\\W_]|[{marks}]))+")
