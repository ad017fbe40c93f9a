"""Finds and removes the wording that many records of a source share, such as a prompt's template."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from headrace.dedup.word_hashes import OVERLAP_WORDS, Hashes, WordHashes, look_up
from headrace.shards.parts import RecordIndex
from headrace.store.hashing import fingerprint

_WORDS, _SHARE, _LEAST_RECORDS = 8, 0.05, 10
_SAMPLE, _EDGE_WORDS = 4096, 1000


def common(parts: Iterable[tuple[RecordIndex, WordHashes]]) -> Hashes:
    """Sorted. It counts in a sample that is chosen by hash, so new records seldom change the result.

    Records with one split key count once: a group's prompt is no boilerplate, however many rollouts it has.
    """
    sample: dict[bytes, NDArray[np.uint32]] = {}
    bound = 1 << 32
    for record_index, prose in parts:
        offsets, draws = prose.offsets, np.frombuffer(record_index.split_keys, ">u4")[3::4].astype(np.int64)
        for record in np.flatnonzero((draws < bound) & (prose.counts > 0)).tolist():
            words = prose.words[offsets[record] : offsets[record + 1]]
            sample.setdefault(
                record_index.split_key(record), np.delete(words, slice(_EDGE_WORDS, -_EDGE_WORDS))
            )
        while len(sample) > _SAMPLE:
            bound //= 2
            sample = {key: words for key, words in sample.items() if int.from_bytes(key[12:]) < bound}
    prose = WordHashes.joined(list(sample.values()))
    hashes, starts = prose.grams(_WORDS)
    each = np.split(hashes, np.searchsorted(starts, prose.offsets[1:]))
    values, records = np.unique(np.concatenate(list(map(np.unique, each))), return_counts=True)
    found: Hashes = values[records >= max(_SHARE * len(sample), _LEAST_RECORDS)]
    return found


def own_words(prose: WordHashes, shared: Hashes) -> NDArray[np.bool_]:
    """Which words are no part of a shared run."""
    hashes, starts = prose.grams(_WORDS)
    own = np.ones(len(prose.words), bool)
    starts = starts[look_up(hashes, shared)[0]]
    for shift in range(_WORDS):
        own[starts + shift] = False
    return own


def only(prose: WordHashes, kept: NDArray[np.bool_]) -> WordHashes:
    """A record of which too little is left is compared whole: its words become one run."""
    left = WordHashes(prose.words[kept], np.bincount(prose.owners[kept], minlength=len(prose.counts)))
    pairs = zip(prose.apart(), left.apart(), strict=True)
    return WordHashes.joined(
        [own if len(own) >= OVERLAP_WORDS or not len(all_) else _as_one(all_) for all_, own in pairs]
    )


def _as_one(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return np.resize(np.frombuffer(fingerprint(words.tobytes()), np.uint32), OVERLAP_WORDS)
