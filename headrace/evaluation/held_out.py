"""Lines up the scores of several models with the held-out records, and marks those that each has seen."""

import logging
import math
from collections.abc import Iterable
from itertools import compress

import numpy as np

from headrace.evaluation.paired import ScoredModel, Units
from headrace.manifest import read_manifest
from headrace.runs.records import iter_records, read_near_copies
from headrace.runs.seen import Seen
from headrace.scores import Scores
from headrace.shards.topics import Keys, Mask, Topics, to_keys
from headrace.store.hashing import DIGEST_SIZE, fingerprint
from headrace.store.paths import StorePath

log = logging.getLogger(__name__)


class HeldOut:
    """The held-out records of a manifest, and the `Units` that a learner has scored on them.

    A unit that is named by a `record_id` is that record. Any other counts only in the overall score.
    """

    def __init__(self, manifest: StorePath, scores: Scores, *, is_by_topic: bool) -> None:
        store, contents = read_manifest(manifest)
        parts = list(iter_records(manifest, "held_out"))
        self._records = Topics.concat([records for _, records in parts])
        self._near_copies = read_near_copies(store, manifest)
        self._is_by_topic = is_by_topic
        named = _to_unit_keys(name for units in scores.units.values() for name in units)
        self.keys = np.union1d(self._records.identities, named)
        """The sorted key of each unit. That of a record is its identity."""
        self._unit_of_record = np.searchsorted(self.keys, self._records.identities)
        self._has_record_units = bool(np.isin(named, self._records.identities).any())

        topic_keys = self.keys.copy()
        topic_keys[self._unit_of_record] = self._records.keys
        sources = {
            source.name: np.zeros(len(self.keys), bool) for source in contents.sources if source.held_out
        }
        for position, records in parts:
            sources[contents.sources[position].name][np.searchsorted(self.keys, records.identities)] = True
        if len(sources) == 1:
            sources = {name: np.ones(len(self.keys), bool) for name in sources}
        self.units = Units(
            np.unique(topic_keys, return_inverse=True)[1],
            np.bincount(self._unit_of_record, minlength=len(self.keys)),
            sources,
        )

    def align(self, run: str | None, scores: Scores, seen: Seen, metrics: Iterable[str]) -> ScoredModel:
        """Return a model's scores for some metrics, in the order of the units."""
        totals, weights = {}, {}
        for metric in metrics:
            units = scores.units.get(metric, {})
            keys = _to_unit_keys(units)
            values = np.array(
                [(math.nan if total is None else total, w) for total, w in units.values()], float
            )
            is_known = np.isin(keys, self.keys)
            positions = np.searchsorted(self.keys, keys[is_known])
            totals[metric], weights[metric] = (
                np.bincount(positions, column[is_known], len(self.keys)).astype(np.float64)
                for column in values.reshape(-1, 2).T
            )
        is_seen = np.zeros(len(self.keys), bool)
        is_seen[self._unit_of_record[self._find_seen_records(seen)]] = True
        if is_seen.any() and not self._has_record_units:
            log.warning(
                "Training has seen %d held-out records. They cannot be left out of the comparison, since the "
                "objective does not name its units by `record_id`.",
                is_seen.sum(),
            )
            is_seen[:] = False
        return ScoredModel(run, totals, weights, is_seen)

    def count_seen(self, seen: Seen) -> int:
        """Return how many of the units that are records a model has seen."""
        return len(np.unique(self._unit_of_record[self._find_seen_records(seen)]))

    def select_names(self, names: list[str], is_selected: Mask) -> set[str]:
        """Return the names of those units that a mask over all units selects."""
        return set(compress(names, np.isin(_to_unit_keys(names), self.keys[is_selected])))

    def _find_seen_records(self, seen: Seen) -> Mask:
        """Return which records were trained on: as they are, under another system prompt, or as a near copy.

        Under `holdout_by: topic`, so is every record whose topic was. If only one of two conversations names
        its group, their prompts decide.
        """
        records = self._records
        copies = self._near_copies.extend(np.intersect1d(np.concatenate(self._near_copies), seen.keys))
        is_seen = np.isin(records.identities, copies)
        is_seen |= _contains(seen.keys, records.identities) | _contains(seen.keys, records.contents)
        if self._is_by_topic:
            is_seen |= _contains(seen.keys, records.keys) | _contains(seen.keys, records.openings)
            is_seen |= _contains(seen.keys, ~records.openings) & ~records.is_named
            # A topic's key changes when its opening becomes common, and release 0.1.0 stored none.
            is_seen |= np.isin(records.openings, records.openings[is_seen])
        return is_seen


def _contains(sorted_keys: Keys, keys: Keys) -> Mask:
    """Like `np.isin`, without sorting what may be a model's whole training set again."""
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys, "left")


def _to_unit_keys(names: Iterable[str]) -> Keys:
    return to_keys(b"".join(map(_to_hash, names)))


def _to_hash(name: str) -> bytes:
    try:
        record_id = bytes.fromhex(name)
    except ValueError:
        record_id = b""
    return record_id if len(record_id) == DIGEST_SIZE else fingerprint(name.encode())
