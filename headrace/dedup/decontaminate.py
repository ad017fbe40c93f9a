"""Decontamination by n-gram overlap: finds the records that share 13 consecutive words with test data.

The length follows GPT-3 (Brown et al., 2020, appendix C). An n-gram that is mostly boilerplate is ignored.
Each record is also hashed as a whole, so that an exact copy is found even if it has no n-gram that counts.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.dedup.removals import LOCATION, Matches, NumberedParts, locate_records
from headrace.dedup.word_hashes import OVERLAP_WORDS, Hashes, WordHashes, find_in_sorted
from headrace.shards.candidates import Candidates
from headrace.shards.parts import RecordIndex
from headrace.shards.shard import Shard, build_list_column, from_numpy
from headrace.shards.topics import Mask
from headrace.store import Store
from headrace.store.hashing import fingerprint

# An n-gram counts if this many of its words are not boilerplate. With fewer, a template followed by one
# common word would be a match.
_MIN_CONTENT_WORDS = 8


class ProtectedPart(NamedTuple):
    """A part with records that must not be trained on."""

    number: int
    """The part's position among the parts of all sources."""
    record_index: RecordIndex
    word_hashes: str
    """The digest of its table of word hashes."""
    is_protected: Mask
    """Shape `[records]`."""


class NgramIndex:
    """A lookup from each n-gram of the protected records to the first of them that contains it.

    It is held in memory, and takes about 12 bytes for each word.
    """

    def __init__(self, store: Store, parts: Iterable[ProtectedPart]) -> None:
        self._store = store
        hashes = [np.empty(0, np.uint64)]
        owners = [np.empty(0, np.uint32)]  # for each hash, the position of its record in `locations`
        locations = [np.empty(0, LOCATION)]
        num_records = 0
        for number, record_index, word_hashes, is_protected in parts:
            part_hashes, records = self._load_ngrams(word_hashes, is_protected)
            hashes.append(part_hashes)
            owners.append((num_records + np.cumsum(is_protected)[records] - 1).astype(np.uint32))
            locations.append(locate_records(number, record_index)[is_protected])
            num_records += len(locations[-1])
        self._hashes, first_occurrences = np.unique(np.concatenate(hashes), return_index=True)
        self._owners = np.concatenate(owners)[first_occurrences]
        self._locations = np.concatenate(locations)

    def find_overlaps(self, parts: NumberedParts, mask_of: Callable[[Candidates], Mask]) -> Matches:
        """Match each record that overlaps with the protected record that owns most of its n-grams.

        `mask_of` says which records of a part to check.
        """
        for number, part in parts:
            hashes, records = self._load_ngrams(part.part.word_hashes, mask_of(part))
            hits, positions = find_in_sorted(hashes, self._hashes)
            # A pair is one integer: the checked record in the high half, the protected one in the low half.
            pairs, counts = np.unique(records[hits] << 32 | self._owners[positions], return_counts=True)
            pairs = pairs[np.argsort(-counts, kind="stable")]
            contaminated, best_pairs = np.unique(pairs >> 32, return_index=True)
            best_owners = pairs[best_pairs] & 0xFFFFFFFF
            yield locate_records(number, part.record_index)[contaminated], self._locations[best_owners]

    def _load_ngrams(self, digest: str, record_mask: Mask) -> tuple[Hashes, NDArray[np.int64]]:
        """Return the n-gram and whole-record hashes of the masked-in records, and the record of each hash."""
        table = Shard(self._store, digest)
        words, offsets = table.flat("words")
        is_content, _ = table.flat("own")
        counts = np.diff(offsets)
        word_mask = np.repeat(record_mask, counts)
        word_hashes = WordHashes(words[word_mask], counts * record_mask)

        hashes, starts = word_hashes.hash_ngrams(OVERLAP_WORDS)
        content_before = np.concatenate([[0], np.cumsum(is_content[word_mask], dtype=np.int64)])
        has_content = content_before[starts + OVERLAP_WORDS] - content_before[starts] >= _MIN_CONTENT_WORDS
        ngram_records = word_hashes.record_of_word[starts[has_content]]

        nonempty_records = np.flatnonzero(record_mask & (counts > 0))
        record_hashes = table.column("whole")[nonempty_records]
        return (
            np.concatenate([hashes[has_content], record_hashes]),
            np.concatenate([ngram_records, nonempty_records]),
        )


def build_columns(word_hashes: WordHashes, is_content: Mask) -> dict[str, pa.Array]:
    """Return the columns that `NgramIndex` needs in a part's table of word hashes.

    `own` is 1 for each word that is not boilerplate, and `whole` is a hash of all of a record's words.
    """
    record_hashes = b"".join(fingerprint(words.tobytes())[:8] for words in word_hashes.split_records())
    return {
        "own": build_list_column(is_content.astype(np.uint8), word_hashes.offsets),
        "whole": from_numpy(np.frombuffer(record_hashes, "<u8")),
    }
