"""What a model has *seen*: the records that its run and all of that run's ancestors trained on.

Each run keeps the whole set in its folder, so it stays known after `gc` has freed the ancestors and their
data. A run of release 0.1.0 gets its set when it is first needed.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np

from headrace.errors import CorruptFileError, DamagedFileError, JobError
from headrace.runs.lineage import RunSegment, iter_segments
from headrace.runs.records import iter_records, read_near_copies
from headrace.runs.run import read_run_file
from headrace.shards.topics import Keys, Mask, concat_keys
from headrace.store import Store
from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned

log = logging.getLogger(__name__)

SEEN_FILE = "seen.json"


class _SeenFile(Versioned):
    keys: str
    """The name in the store of `Seen.keys`, as little-endian bytes."""
    unknown: list[str]


@dataclass(frozen=True)
class Seen:
    """The records that a model has seen."""

    keys: Keys
    """The sorted keys of their `Topics`, and the identities of their near copies.

    The opening of a record that names its group is inverted, since it ties the record to no other that does.
    """
    unknown: list[str]
    """The ancestors whose records are not among them, because those were freed or lost too early."""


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
    return int(np.isin(identities, seen.keys, invert=True).sum())


def forget_seen(store: Store, run: str) -> None:
    """Remove a run's set, before the run is trained again."""
    (_folder(store, run) / SEEN_FILE).unlink(missing_ok=True)


def _load(store: Store, run: str) -> Seen | None:
    path = _folder(store, run) / SEEN_FILE
    try:
        saved = read_versioned(path, _SeenFile)
        return Seen(np.frombuffer(store.get(saved.keys), "<u8"), saved.unknown)
    except FileNotFoundError:
        return None
    except (DamagedFileError, CorruptFileError):
        log.warning("%s is damaged, so the run's records are worked out again.", path)
        return None


def _extend(store: Store, inherited: Seen, run: str) -> Seen:
    """Add a run's own records to those that its starting model has seen, and save the result."""
    try:
        own = [keys for segment in iter_segments(store, run) for keys in _iter_keys(store, segment)]
    except (JobError, CorruptFileError):  # not saved, since the next preparation may restore its data
        return Seen(inherited.keys, [*inherited.unknown, run])
    seen = Seen(np.unique(concat_keys([inherited.keys, *own])), inherited.unknown)
    saved = _SeenFile(store.put(seen.keys.tobytes()), seen.unknown)
    write_file(_folder(store, run) / SEEN_FILE, msgspec.json.encode(saved), durable=True)
    return seen


def _iter_keys(store: Store, segment: RunSegment) -> Iterator[Keys]:
    identities = []
    for _, records in iter_records(segment.manifest_path, "train", _find_trained_samples(segment)):
        identities.append(records.identities)
        named_openings = ~records.openings[records.is_named]
        yield np.unique(concat_keys([records.identities, records.keys, named_openings, records.contents]))
    yield read_near_copies(store, segment.manifest_path).extend(concat_keys(identities))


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
