"""What a model has *seen*: the records that its run and all of that run's ancestors trained on.

Each run keeps the whole set in its folder, so it stays known after `gc` has freed the ancestors and their
data. A run of release 0.1.0 gets its set when it is first needed.
"""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np

from headrace.errors import CorruptFileError, DamagedFileError, JobError
from headrace.manifest import find_prepared
from headrace.runs.journal import Journal
from headrace.runs.learnt import ENTRY, NOTHING_LEARNT, Learnt
from headrace.runs.lineage import RunSegment, iter_segments
from headrace.runs.records import iter_records, list_identities, read_near_copies
from headrace.runs.run import read_run_file
from headrace.shards.topics import Keys, Mask, concat_keys
from headrace.store import Store
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned

log = logging.getLogger(__name__)

SEEN_FILE = "seen.json"


class Novelty(NamedTuple):
    """How many of a run's records its starting model had not seen, and how many it had."""

    new: int
    replayed: int


class _SeenFile(Versioned):
    keys: str
    """The name in the store of `Seen.keys`, as little-endian bytes."""
    unknown: list[str]
    learnt: str = ""
    """The name in the store of `Learnt.entries`."""
    novelty: Novelty | None = None


@dataclass(frozen=True)
class Seen:
    """The records that a model has seen."""

    keys: Keys
    """The sorted keys of their `Topics`, and the identities of their near copies.

    The opening of a record that names its group is inverted, since it ties the record to no other that does.
    """
    unknown: list[str]
    """The ancestors whose records are not among them, because those were freed or lost too early."""
    learnt: Learnt = NOTHING_LEARNT
    """It leaves out what the job's base model had learnt."""
    novelty: Novelty | None = None
    """Of the model's own run, if that is known."""

    def is_new(self, identities: Keys) -> Mask:
        """Return which records the model has not been trained on.

        Unlike `keys`, this leaves out near copies, since one may be the correction of the record that it had.
        A record that was edited and then restored is new again.
        """
        entries = self.learnt.look_up(identities)
        return np.asarray((entries["last"] == 0) | entries["has_left"])

    def count_novelty(self, identities: Keys) -> Novelty:
        new = int(self.is_new(identities).sum())
        return Novelty(new, len(identities) - new)

    def count_vanished(self, present: Keys) -> int:
        """Return how many of the records that the model has learnt are not among `present`."""
        return int(np.isin(self.learnt.entries["identity"], present, invert=True).sum())


NOTHING_SEEN = Seen(concat_keys([]), [])


def find_seen(store: Store, run: str) -> Seen:
    """Return what the model of a finished run has seen. It is worked out and saved unless the run has it."""
    unsaved: list[str] = []
    ancestor: str | None = run
    while ancestor and ancestor not in unsaved and not (seen := _load(store, ancestor)):
        unsaved.append(ancestor)
        run_file = read_run_file(_folder(store, ancestor))
        ancestor = run_file and (run_file.get("started_from") or run_file.get("base_run"))
    seen = seen or NOTHING_SEEN
    for descendant in reversed(unsaved):
        seen = _extend(store, seen, descendant)
    return seen


def count_new_records(store: Store, manifest: StorePath, run: str | None) -> int:
    """Return how many of a manifest's training records the model of a finished run has not seen."""
    seen = find_seen(store, run) if run else NOTHING_SEEN
    identities = concat_keys([records.identities for _, records in iter_records(manifest, "train")])
    return seen.count_novelty(identities).new


def list_trained(segment: RunSegment) -> Keys:
    """Return the identity of each record that a segment's steps take."""
    parts = iter_records(segment.manifest_path, "train", _find_trained_samples(segment))
    return concat_keys([records.identities for _, records in parts])


def forget_seen(store: Store, run: str) -> None:
    """Remove a run's set, before the run is trained again."""
    (_folder(store, run) / SEEN_FILE).unlink(missing_ok=True)


def _load(store: Store, run: str) -> Seen | None:
    path = _folder(store, run) / SEEN_FILE
    try:
        saved = read_versioned(path, _SeenFile)
        if not saved.learnt:  # `_extend` adds it
            return None
        learnt = Learnt(np.frombuffer(store.get(saved.learnt), ENTRY))
        return Seen(np.frombuffer(store.get(saved.keys), "<u8"), saved.unknown, learnt, saved.novelty)
    except FileNotFoundError:
        return None
    except (DamagedFileError, CorruptFileError):
        log.warning("%s is damaged, so the run's records are worked out again.", path)
        return None


def _extend(store: Store, inherited: Seen, run: str) -> Seen:
    """Add a run's own records to those that its starting model has seen, and save the result."""
    run_file = read_run_file(_folder(store, run))
    start = inherited if run_file and run_file.get("started_from") else NOTHING_SEEN
    try:
        segments = list(iter_segments(store, run))
        own = [_list_keys(store, segment) for segment in segments]
        # A queue's rounds say nothing of the records that it holds.
        is_whole = not Journal(_folder(store, run)).rounds()
        present = list_identities(find_prepared(segments[0].manifest_path)) if is_whole else None
    except (JobError, CorruptFileError):  # not saved, since the next preparation may restore its data
        return replace(inherited, unknown=[*inherited.unknown, run], novelty=None)
    trained = concat_keys([identities for identities, _ in own])
    seen = Seen(
        np.unique(concat_keys([inherited.keys, *(keys for _, keys in own)])),
        inherited.unknown,
        start.learnt.extend(trained, trained[start.is_new(trained)], present),
        start.count_novelty(trained),
    )
    keys, learnt = store.put(seen.keys.tobytes()), store.put(seen.learnt.entries.tobytes())
    saved = _SeenFile(keys, seen.unknown, learnt, seen.novelty)
    write_file(_folder(store, run) / SEEN_FILE, msgspec.json.encode(saved), durable=True)
    return seen


def _list_keys(store: Store, segment: RunSegment) -> tuple[Keys, Keys]:
    """Return the identities of the records that a segment has trained on, and their `Seen.keys`."""
    identities, keys = [], []
    for _, records in iter_records(segment.manifest_path, "train", _find_trained_samples(segment)):
        identities.append(records.identities)
        named_openings = ~records.openings[records.is_named]
        keys.append(
            np.unique(concat_keys([records.identities, records.keys, named_openings, records.contents]))
        )
    trained = concat_keys(identities)
    return trained, concat_keys([*keys, read_near_copies(store, segment.manifest_path).extend(trained)])


def _find_trained_samples(segment: RunSegment) -> dict[str, Mask]:
    """Return which samples the segment's steps took, for the groups of sources with less than an epoch."""
    if segment.plan is None:
        return {}
    epochs = segment.plan.epochs_by_source(segment.steps)
    masks = {
        group.index: np.zeros(group.samples, bool)
        for position, source in enumerate(segment.manifest.sources)
        for group in source.train
        if epochs.get(position, 0) < 1
    }
    if masks:
        for _, (_, rows) in zip(range(segment.steps), segment.plan.steps(0), strict=False):
            for row in rows:
                if row.group and (mask := masks.get(row.group.group.index)) is not None:
                    mask[row.sample_indices] = True
    return masks


def _folder(store: Store, run: str) -> StorePath:
    return store.root / "runs" / run
