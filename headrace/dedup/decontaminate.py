"""Finds the records that share a run of words with data that must not be trained on."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.dedup.removals import PLACE, Numbered, Pairs, places
from headrace.dedup.word_hashes import OVERLAP_WORDS, Hashes, WordHashes, look_up
from headrace.shards.candidates import Candidates
from headrace.shards.parts import RecordIndex
from headrace.shards.shard import Shard, from_numpy, token_column
from headrace.store import Store
from headrace.store.hashing import fingerprint

Chosen = NDArray[np.bool_]

_OWN_WORDS = 8  # of a run that counts; fewer would let a template and one common word match


class NgramIndex:
    """The runs of words of some records. They are held in memory, at 12 bytes a word."""

    def __init__(self, store: Store, parts: Iterable[tuple[int, RecordIndex, str, Chosen]]) -> None:
        """Each part is (its number, its ledger, its prose, which of its records count)."""
        self._store, count = store, 0
        hashes, owners, records = [np.empty(0, np.uint64)], [np.empty(0, np.uint32)], [np.empty(0, PLACE)]
        for number, record_index, prose, chosen in parts:
            own, among = self._runs(prose, chosen)
            hashes.append(own)
            owners.append((count + np.cumsum(chosen)[among] - 1).astype(np.uint32))
            records.append(places(number, record_index)[chosen])
            count += len(records[-1])
        self._hashes, first = np.unique(np.concatenate(hashes), return_index=True)
        self._owners, self._places = np.concatenate(owners)[first], np.concatenate(records)

    def overlapping(self, parts: Numbered, among: Callable[[Candidates], Chosen]) -> Pairs:
        """Each such record, with the one that it shares the most runs with."""
        for number, part in parts:
            hashes, records = self._runs(part.part.word_hashes, among(part))
            found, there = look_up(hashes, self._hashes)
            pairs, runs = np.unique(records[found] << 32 | self._owners[there], return_counts=True)
            pairs = pairs[np.argsort(-runs, kind="stable")]
            going, best = np.unique(pairs >> 32, return_index=True)
            yield places(number, part.record_index)[going], self._places[pairs[best] & 0xFFFFFFFF]

    def _runs(self, name: str, chosen: Chosen) -> tuple[Hashes, NDArray[np.int64]]:
        """The hashes of the chosen records' runs, and each one's record."""
        shard = Shard(self._store, name)
        (words, offsets), own = shard.flat("words"), shard.flat("own")[0]
        counts = np.diff(offsets)
        kept, whole = np.repeat(chosen, counts), np.flatnonzero(chosen & (counts > 0))
        prose, before = (
            WordHashes(words[kept], counts * chosen),
            np.concatenate([[0], np.cumsum(own[kept], dtype=np.int64)]),
        )
        hashes, starts = prose.grams(OVERLAP_WORDS)
        counted = before[starts + OVERLAP_WORDS] - before[starts] >= _OWN_WORDS
        records = prose.owners[starts[counted]]
        return np.concatenate([hashes[counted], shard.column("whole")[whole]]), np.concatenate(
            [records, whole]
        )


def columns(prose: WordHashes, own: Chosen) -> dict[str, pa.Array]:
    """What a part's prose needs beside its words: which are no boilerplate, and a hash of each record."""
    whole = b"".join(fingerprint(words.tobytes())[:8] for words in prose.apart())
    return {
        "own": token_column(own.astype(np.uint8), prose.offsets),
        "whole": from_numpy(np.frombuffer(whole, "<u8")),
    }
