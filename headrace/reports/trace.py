"""`headrace trace`: finds the records of a step, and the steps of a record or why it was dropped."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.manifest import SourceEntry, Split, find_prepared, read_drops, read_manifest
from headrace.runs.lineage import RunSegment
from headrace.shards.groups import GroupReader
from headrace.shards.parts import RecordIndex
from headrace.store import Store
from headrace.strings.urls import redact

_MAX_FILES_LISTED = 5

_OutcomeIndices = NDArray[np.int64]
"""For each record of a shard or each sample of a group, the index of its `RecordOutcome`, or `_UNTRACED`."""
_UNTRACED = -1

Fate = Literal["trained", "not reached", "not replayed", "held out", "dropped"]


class RecordOutcome(Struct, omit_defaults=True):
    """What became of one record in one segment of a run."""

    source: str
    record: str
    """The record's origin, such as `data.jsonl:12`."""
    status: Fate = msgspec.field(name="fate")
    """`not reached` means that it is in the training split, but the steps ended before its turn.
    `not replayed` means that an earlier run trained on it, and `replay` did not choose it."""
    steps: list[int]
    """The steps that trained on it, counted from 1."""
    reason: str = ""
    """Why it was dropped."""
    detail: str = ""


def trace_step(segments: Sequence[RunSegment], step: int) -> list[tuple[str, str]]:
    """Return the source name and origin of each record in a step. Steps count from 1, as in the log."""
    for segment in segments:
        if segment.plan and segment.steps_before < step <= segment.steps_before + segment.steps:
            return segment.plan.origins(step - segment.steps_before - 1)
    total_steps = sum(segment.steps for segment in segments)
    raise JobError(f"--step {step}: there are {total_steps:,} steps, counted from 1.")


def trace_record(
    store: Store, segments: Sequence[RunSegment], query: str, job_folder: Path
) -> list[RecordOutcome]:
    """Return what became of the records that `query` names, or raise `JobError` if it names none.

    `query` is a record's origin, such as `data.jsonl:12` or `data.parquet#3`, or a file for all its records.
    """
    files = {
        origin.file
        for segment in segments
        for source in segment.manifest.sources
        for entry in source.shards
        for origin in entry.origins
    }
    file, suffix = resolve_origin(files, query, job_folder)
    outcomes = [outcome for segment in segments for outcome in _trace_segment(store, segment, file, suffix)]
    if not outcomes:
        raise JobError(f"--record: no record starts at {file}{suffix}. The file's name alone lists them all.")
    return outcomes


def resolve_origin(files: set[str], query: str, job_folder: Path) -> tuple[str, str]:
    """Return which of `files` the value of `--record` names, and its suffix, such as `:12`, if it has one."""
    name, suffix = query, ""
    # A file's own name may end like an origin, so the whole query is tried as a file first.
    if not _match_files(files, query, job_folder) and (match := re.fullmatch(r"(.+?)(:\d+|#.+)", query)):
        name, suffix = match.groups()
    name = redact(name)
    matches = _match_files(files, name, job_folder)
    if len(matches) != 1:
        cause = "names several files" if matches else "is no file that was read"
        options = sorted(matches or files)
        listed = ", ".join(options[:_MAX_FILES_LISTED])
        if len(options) > _MAX_FILES_LISTED:
            listed += " and more"
        raise JobError(f"--record: '{name}' {cause}. There are {listed}.")
    return matches[0], suffix


def _match_files(files: set[str], name: str, job_folder: Path) -> list[str]:
    """Return the files that match `name` exactly, or else as a path from here, or else as a path's end."""
    if name in files:
        return [name]
    same_path = [file for file in files if os.path.normpath(job_folder / file) == os.path.abspath(name)]
    return same_path or [file for file in files if file.endswith(f"/{name}")]


def _trace_segment(store: Store, segment: RunSegment, file: str, suffix: str) -> list[RecordOutcome]:
    """Return the outcomes, within one segment, of a file's records, or of those at a suffix such as `:12`.

    1. Find the records in the record indexes. Each starts as "dropped".
    2. Mark those with a sample in a group as "not replayed", "not reached" or "held out".
    3. Replay the plan, and mark those that a step has as "trained".
    4. Look up the reasons of those that are still "dropped".
    """
    outcomes: list[RecordOutcome] = []
    train_groups: dict[int, _OutcomeIndices] = {}
    prepared = read_manifest(find_prepared(segment.manifest_path))[1]
    for source, whole in zip(segment.manifest.sources, prepared.sources, strict=True):
        shards = _add_outcomes(store, source, file, suffix, outcomes)
        if segment.manifest.choice:
            _mark_split(store, whole, "train", "not replayed", shards, outcomes)
        train_groups |= _mark_split(store, source, "train", "not reached", shards, outcomes)
        _mark_split(store, source, "held_out", "held out", shards, outcomes)
    _mark_trained(segment, train_groups, outcomes)
    _add_drop_reasons(segment, outcomes)
    return outcomes


def _add_outcomes(
    store: Store, source: SourceEntry, file: str, suffix: str, outcomes: list[RecordOutcome]
) -> dict[int, _OutcomeIndices]:
    """Append an outcome for each matching record. Return their indices by the number of their shard."""
    shards = {}
    for shard_number, entry in enumerate(source.shards):
        if not any(origin.file == file for origin in entry.origins):
            continue
        record_index = store.get_value(entry.record_index, RecordIndex)
        indices = np.full(len(record_index.lines), _UNTRACED)
        for record, piece in enumerate(record_index.pieces):
            origin = record_index.origin(entry.origins, record)
            # The separator is skipped, so that `:12` and `#12` find the same record.
            if entry.origins[piece].file == file and (not suffix or origin[len(file) + 1 :] == suffix[1:]):
                indices[record] = len(outcomes)
                outcomes.append(RecordOutcome(source.name, origin, "dropped", []))
        if (indices != _UNTRACED).any():
            shards[shard_number] = indices
    return shards


def _mark_split(
    store: Store,
    source: SourceEntry,
    split: Split,
    status: Fate,
    shards: dict[int, _OutcomeIndices],
    outcomes: list[RecordOutcome],
) -> dict[int, _OutcomeIndices]:
    """Mark the records that have a sample in a split. Return the samples' indices by `id` of their group."""
    groups = {}
    for group, shard_numbers in source.groups_with_shard_numbers(split):
        if shards.keys().isdisjoint(shard_numbers):
            continue
        open_group = GroupReader(store, group)
        indices = np.full(len(open_group.lengths), _UNTRACED)
        for position, shard_number in enumerate(shard_numbers):
            if shard_number in shards:
                is_in_shard = open_group.shard_of == position
                records = open_group.shard(position).column("record")[open_group.row_of[is_in_shard]]
                indices[is_in_shard] = shards[shard_number][records]
        for index in indices[indices != _UNTRACED].tolist():
            outcomes[index].status = status
        groups[id(group)] = indices
    return groups


def _mark_trained(
    segment: RunSegment, train_groups: dict[int, _OutcomeIndices], outcomes: list[RecordOutcome]
) -> None:
    """Replay the segment's plan, and add each step to the outcomes of the records that it has."""
    if not (segment.plan and train_groups):
        return
    for step, rows in islice(segment.plan.steps(0), segment.steps):
        indices: set[int] = set()
        for row in rows:
            if row.group and id(row.group.group) in train_groups:
                indices.update(train_groups[id(row.group.group)][row.sample_indices].tolist())
        for index in indices - {_UNTRACED}:
            outcomes[index].status = "trained"
            outcomes[index].steps.append(segment.steps_before + step + 1)


def _add_drop_reasons(segment: RunSegment, outcomes: list[RecordOutcome]) -> None:
    """Copy the reason and detail of each dropped record from the manifest's file of drops."""
    # A converter can make several records of one line. They share an origin, and are matched in order.
    unexplained: dict[tuple[str, str], list[RecordOutcome]] = {}
    for outcome in outcomes:
        if outcome.status == "dropped":
            unexplained.setdefault((outcome.source, outcome.record), []).append(outcome)
    if not unexplained:
        return
    for drop in read_drops(segment.manifest_path):
        if same_origin := unexplained.get((drop.source, drop.record)):
            outcome = same_origin.pop(0)
            outcome.reason, outcome.detail = drop.reason, drop.detail
