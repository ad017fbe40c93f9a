"""Boilerplate: wording that many records of a source share, such as a prompt template.

Shared wording would make unrelated records look like near duplicates, or like copies of test data. So both
comparisons discount it. The records that are trained on keep it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from headrace.dedup.word_hashes import OVERLAP_WORDS, Hashes, WordHashes, find_in_sorted
from headrace.shards.parts import RecordIndex
from headrace.shards.topics import Mask
from headrace.store.hashing import fingerprint

# An n-gram of this many words is boilerplate if the records that contain it reach both minimums.
_NGRAM_WORDS = 8
_MIN_RECORD_FRACTION = 0.05
_MIN_RECORDS = 10

_MAX_SAMPLED_RECORDS = 4096
_MAX_WORDS_AT_EACH_END = 1000  # the middle of a longer record is not searched


def find_common_ngrams(parts: Iterable[tuple[RecordIndex, WordHashes]]) -> Hashes:
    """Return the sorted hashes of the n-grams that are boilerplate in a source.

    The n-grams are counted in a sample: the records whose split key hashes below a threshold, which is halved
    until the sample is small enough. So new records seldom change the result.

    Records with the same split key count once: a group's prompt is not boilerplate, however many rollouts
    repeat it.
    """
    sample: dict[bytes, NDArray[np.uint32]] = {}
    threshold = 1 << 32
    for record_index, word_hashes in parts:
        offsets = word_hashes.offsets
        # The last 4 of a key's 16 bytes. The first 4 decide whether the record is held out.
        key_hashes = np.frombuffer(record_index.split_keys, ">u4")[3::4].astype(np.int64)
        for record in np.flatnonzero((key_hashes < threshold) & (word_hashes.counts > 0)).tolist():
            words = word_hashes.words[offsets[record] : offsets[record + 1]]
            ends = np.delete(words, slice(_MAX_WORDS_AT_EACH_END, -_MAX_WORDS_AT_EACH_END))
            sample.setdefault(record_index.split_key(record), ends)
        while len(sample) > _MAX_SAMPLED_RECORDS:
            threshold //= 2
            sample = {key: words for key, words in sample.items() if int.from_bytes(key[12:]) < threshold}
    sampled_words = WordHashes.from_records(list(sample.values()))
    hashes, starts = sampled_words.hash_ngrams(_NGRAM_WORDS)
    hashes_by_record = np.split(hashes, np.searchsorted(starts, sampled_words.offsets[1:]))
    distinct_in_record = np.concatenate(list(map(np.unique, hashes_by_record)))
    ngrams, record_counts = np.unique(distinct_in_record, return_counts=True)
    common: Hashes = ngrams[record_counts >= max(_MIN_RECORD_FRACTION * len(sample), _MIN_RECORDS)]
    return common


def mask_content(word_hashes: WordHashes, common_ngrams: Hashes) -> Mask:
    """Return a mask of shape `[words]` that is True for each word outside all boilerplate n-grams."""
    hashes, starts = word_hashes.hash_ngrams(_NGRAM_WORDS)
    matches, _ = find_in_sorted(hashes, common_ngrams)
    boilerplate_starts = starts[matches]
    is_content = np.ones(len(word_hashes.words), bool)
    for shift in range(_NGRAM_WORDS):
        is_content[boilerplate_starts + shift] = False
    return is_content


def strip(word_hashes: WordHashes, is_content: Mask) -> WordHashes:
    """Remove the boilerplate words from each record.

    A record with fewer than `OVERLAP_WORDS` words left is too short for a fuzzy comparison. It gets stand-in
    words instead, which match only a record that has exactly the same words, boilerplate included.
    """
    content_counts = np.bincount(word_hashes.record_of_word[is_content], minlength=len(word_hashes.counts))
    content = WordHashes(word_hashes.words[is_content], content_counts)
    return WordHashes.from_records(
        [
            stripped if len(stripped) >= OVERLAP_WORDS or not len(full) else _make_stand_in(full)
            for full, stripped in zip(word_hashes.split_records(), content.split_records(), strict=True)
        ]
    )


def _make_stand_in(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Return `OVERLAP_WORDS` pseudo-words that are derived from one hash of all of a record's words."""
    return np.resize(np.frombuffer(fingerprint(words.tobytes()), np.uint32), OVERLAP_WORDS)
