"""Finds the records of training sources that are about the same thing as a record with `role: eval`."""

import numpy as np

from headrace.dedup.removals import LOCATION, Matches, NumberedParts, locate_records
from headrace.dedup.word_hashes import find_in_sorted
from headrace.shards.topics import Keys, concat_keys
from headrace.store.spill import Rows


def find_eval_overlaps(eval_parts: NumberedParts, train_parts: NumberedParts) -> Matches:
    """Match each training record with an evaluation record that has its topic or its content.

    If only one of two conversations names its group, their prompts decide. A record whose own data assigns it
    to a split is left alone. The keys of the evaluation records are held in memory.
    """
    own_keys, opening_keys, locations = [], [], [np.empty((0,), LOCATION)]
    content_keys = []
    for number, part in eval_parts:
        own_keys.append(part.topics.keys[part.is_kept])
        opening_keys.append(part.topics.openings[part.is_kept])
        content_keys.append(part.topics.contents[part.is_kept])
        locations.append(locate_records(number, part.record_index)[part.is_kept])
    topics, openings, contents = (
        _Lookup(concat_keys(keys), np.concatenate(locations))
        for keys in (own_keys, opening_keys, content_keys)
    )
    for number, part in train_parts:
        is_candidate = part.is_kept & (np.frombuffer(part.record_index.sides, np.uint8) == 0)
        records = locate_records(number, part.record_index)
        for lookup, keys in (
            (contents, part.topics.contents),
            (topics, part.topics.keys),
            (topics, part.topics.openings),
            (openings, part.topics.keys),
        ):
            candidates = np.flatnonzero(is_candidate)
            hits, positions = find_in_sorted(keys[candidates], lookup.keys)
            is_candidate[candidates[hits]] = False
            yield records[candidates[hits]], lookup.locations[positions]


class _Lookup:
    """Sorted distinct keys, each with the location of the first record that has it."""

    def __init__(self, keys: Keys, locations: Rows) -> None:
        self.keys, first = np.unique(keys, return_index=True)
        self.locations = locations[first]
