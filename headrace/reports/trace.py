"""From a step to its records, and from a record to its steps or to why it was dropped."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.manifest import SourceEntry, Split, read_drops
from headrace.reports.lineage import RunSegment
from headrace.shards.groups import OpenGroup
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.strings.urls import redact


class RecordOutcome(Struct, omit_defaults=True):
    source: str
    record: str
    fate: Literal["trained", "not reached", "held out", "dropped"]
    steps: list[int]
    reason: str = ""
    detail: str = ""


def trace_step(stretches: Sequence[RunSegment], step: int) -> list[tuple[str, str]]:
    """Each one's source and origin. Steps count from 1, as in the log."""
    for each in stretches:
        if each.plan and each.before < step <= each.before + each.steps:
            return each.plan.origins(step - each.before - 1)
    raise JobError(
        f"--step {step}: there are {sum(each.steps for each in stretches):,} steps, counted from 1."
    )


def trace_record(
    store: Store, stretches: Sequence[RunSegment], wanted: str, folder: Path
) -> list[RecordOutcome]:
    """`wanted` is a record's origin, or a file for all of its records. `folder` is the job's."""
    files = {o.file for each in stretches for s in each.manifest.sources for e in s.shards for o in e.origins}
    name, place = wanted, ""
    if not _named(files, wanted, folder) and (parts := re.fullmatch(r"(.+?)(:\d+|#.+)", wanted)):
        name, place = parts.groups()
    found = _named(files, name := redact(name), folder)
    if len(found) != 1:
        known = sorted(found or files)
        cause = "names several files" if found else "is no file that was read"
        raise JobError(
            f"--record: '{name}' {cause}. There are {', '.join(known[:5])}{' and more' * bool(known[5:])}."
        )
    fates = [fate for each in stretches for fate in _fates(store, each, found[0], place)]
    if not fates:
        raise JobError(
            f"--record: no record starts at {found[0]}{place}. The file's name alone lists them all."
        )
    return fates


def _named(files: set[str], name: str, folder: Path) -> list[str]:
    """By the name in the job, by a path from here, or by the end of a name."""
    same = [file for file in files if os.path.normpath(folder / file) == os.path.abspath(name)]
    return [name] if name in files else same or [file for file in files if file.endswith(f"/{name}")]


def _fates(store: Store, stretch: RunSegment, file: str, place: str) -> Iterator[RecordOutcome]:
    fates: list[RecordOutcome] = []
    trained: dict[int, NDArray[np.int64]] = {}
    for source in stretch.manifest.sources:
        owners: dict[int, NDArray[np.int64]] = {}  # by shard, each record's place in `fates`, or -1
        for number, entry in enumerate(source.shards):
            if any(origin.file == file for origin in entry.origins):
                record_index = store.get_value(entry.record_index, RecordIndex)
                owners[number] = np.full(len(record_index.lines), -1)
                for record, piece in enumerate(record_index.pieces):
                    origin = record_index.origin(entry.origins, record)
                    if entry.origins[piece].file == file and (
                        not place or origin[len(file) + 1 :] == place[1:]
                    ):
                        owners[number][record] = len(fates)
                        fates.append(RecordOutcome(source.name, origin, "dropped", []))
        owners = {number: each for number, each in owners.items() if (each >= 0).any()}
        trained |= _mark(store, source, "train", owners, fates)
        _mark(store, source, "held_out", owners, fates)

    for step, rows in islice(stretch.plan.steps(0), stretch.steps) if stretch.plan and trained else ():
        own = (
            trained[id(r.group.group)][r.members] for r in rows if r.group and id(r.group.group) in trained
        )
        for number in {number for each in own for number in each.tolist()} - {-1}:
            fates[number].fate = "trained"
            fates[number].steps.append(stretch.before + step + 1)

    dropped: dict[
        tuple[str, str], list[RecordOutcome]
    ] = {}  # a converter can make several records of one line
    for fate in (fate for fate in fates if fate.fate == "dropped"):
        dropped.setdefault((fate.source, fate.record), []).append(fate)
    for line in read_drops(stretch.path) if dropped else ():
        if waiting := dropped.get((line.source, line.record)):
            fate = waiting.pop(0)
            fate.reason, fate.detail = line.reason, line.detail
    yield from fates


def _mark(
    store: Store,
    source: SourceEntry,
    split: Split,
    owners: dict[int, NDArray[np.int64]],
    fates: list[RecordOutcome],
) -> dict[int, NDArray[np.int64]]:
    """Notes which records the split has. Returns, by each group's `id`, its samples' places in `fates`."""
    found = {}
    for group, numbers in source.groups_with_shard_numbers(split):
        if not owners.keys().isdisjoint(numbers):
            index = OpenGroup(store, group)
            found[id(group)] = samples = np.full(len(index.lengths), -1)
            for place, number in enumerate(numbers):
                if number in owners:
                    own = index.shard_of == place
                    samples[own] = owners[number][index.shard(place).column("record")[index.row_of[own]]]
            for number in samples[samples >= 0].tolist():
                fates[number].fate = "not reached" if split == "train" else "held out"
    return found
