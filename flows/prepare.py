"""Preparation: download -> qrels -> parse -> topics -> filter -> augment -> convert -> tokenize -> select."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import tee

from headrace.errors import CorruptFileError
from headrace.manifest import RawSource, add_raw_sources, find_validation
from headrace.parallel.threads import run_in_background
from headrace.plugin import Notes
from headrace.reports.results import PrepareResult, prepare_result
from headrace.runs.alarms import watch_sources
from headrace.runs.defaults import save_defaults
from headrace.runs.history import Preparation, history_of
from headrace.runs.settings_diff import snapshot_settings
from headrace.shards.parts import Bundle, Listing, ListingRef
from headrace.steps.intake import store_parts
from headrace.steps.screen import Screen
from headrace.steps.select import PreparedData
from headrace.store.downloads import record_downloads
from headrace.store.paths import StorePath
from headrace.tasks.augment import augment
from headrace.tasks.convert import convert
from headrace.tasks.download import download
from headrace.tasks.examples import examples
from headrace.tasks.filter import filter as filter_records
from headrace.tasks.hash_words import hash_words
from headrace.tasks.joint_stage import find_joint_stage, joint_stage
from headrace.tasks.parse import join_and_parse
from headrace.tasks.select import select
from headrace.tasks.stage import run_stages
from headrace.tasks.tokenize import tokenize
from headrace.tasks.topics import has_conversations, topics
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_MAX_CONCURRENT_DOWNLOADS = 8


def prepare_job(workspace: Workspace) -> PrepareResult:
    """Prepare all of a job's data, raise its alarms, and return what `headrace prepare` prints."""
    prepared = prepare_data(workspace)
    return prepare_result(prepared, watch_sources(workspace, prepared.manifest))


def prepare_data(workspace: Workspace, max_parts: int | None = None) -> PreparedData:
    """Build a job's manifest, or with `max_parts` a preview of it. Corrupt cached files are built again."""
    try:
        return _build_manifest(workspace, max_parts)
    except CorruptFileError:
        log.warning("The store has corrupt files. All are checked now, and the corrupt ones built again.")
        workspace.store.remove_corrupt()
        # A new workspace resolves the recipes again, since the stored tokenizer may be among those files.
        return _build_manifest(Workspace(workspace.job, workspace.store, workspace.pool), max_parts)


def _build_manifest(workspace: Workspace, max_parts: int | None) -> PreparedData:
    """Download every source, build its shards, and select."""
    sources = workspace.job.inputs
    _warn_of_unfiltered(workspace)
    with workspace.store.protect_from_gc() as began, record_downloads() as downloads:
        arriving, arrived = tee(_download_all(workspace, max_parts))
        shards = build_sources(workspace, arriving)
        prepared = select(workspace, shards)
        raws = list(arrived)
        _save_raw(workspace, prepared.manifest, raws)
        if workspace.job.needs_examples:
            examples(workspace, prepared.manifest, shards)
    if max_parts is None:
        save_defaults(workspace)
    if max_parts is None and not workspace.job.is_swept:  # `headrace train` must not get a variant's data
        listings = {source.name: raw for source, raw in zip(sources, raws, strict=True)}
        settings, objects = snapshot_settings(workspace), sorted(workspace.used_objects)
        used = sorted({folder.name for folder in downloads.used})
        history_of(workspace).save_preparation(
            Preparation(prepared.manifest.stem, began, settings, listings, objects, used)
        )
    return prepared


def _warn_of_unfiltered(workspace: Workspace) -> None:
    last = history_of(workspace).preparation() if workspace.job.raw_filters else None
    for ref in workspace.job.raw_filters:
        if last and f"the code of {ref.name}" not in last.settings:
            log.warning(
                f"This job was prepared without `{ref.name}` before. What that left in the store, and what "
                "its models have learnt, stays. For a store without it, start a new one."
            )


def _download_all(workspace: Workspace, max_parts: int | None) -> Iterator[ListingRef]:
    """Yield each source's raw parts. Downloads overlap with the building, unless they need the pool too."""
    sources = workspace.job.inputs
    calls = [partial(download, workspace, number, max_parts) for number in range(len(sources))]
    if Screen.for_source(workspace, sources[0]).is_active:
        return (call() for call in calls)
    return (raw.result() for raw in run_in_background(calls, _MAX_CONCURRENT_DOWNLOADS))


def build_sources(workspace: Workspace, raws: Iterable[ListingRef]) -> list[ListingRef]:
    """Build each source's shards as it arrives. Conversations wait, since their topics depend on them all."""
    parsed = link_sources(workspace, (parse_source(workspace, raw) for raw in raws))
    begun = [each if has_conversations(workspace, each) else build_shards(workspace, each) for each in parsed]
    return [
        build_shards(workspace, each) if has_conversations(workspace, each) else each
        for each in add_topics(workspace, begun)
    ]


def parse_source(workspace: Workspace, raw: ListingRef) -> ListingRef:
    """Take one source from its raw parts to its records."""
    _, source = workspace.load_listing(raw)
    if source.role == "exclude":  # it is never trained on, so only its words are needed
        return hash_words(workspace, raw)
    return join_and_parse(workspace, raw)


def link_sources(workspace: Workspace, parsed: Iterable[ListingRef]) -> Iterable[ListingRef]:
    """Run the filters and the kind's joint stage, if it has one. Only then does this wait for all sources."""
    which = find_joint_stage(workspace)
    if which is None:
        return parsed
    if workspace.job.record_filters:
        parsed = (filter_records(workspace, records) for records in parsed)
    return joint_stage(workspace, list(parsed), which)


def add_topics(workspace: Workspace, parsed: Sequence[ListingRef]) -> list[ListingRef]:
    """Return the sources in the same order, with topics in those that hold parsed conversations."""
    before = [records for records in parsed if has_conversations(workspace, records)]
    after = dict(zip(before, topics(workspace, before) if before else (), strict=True))
    return [after.get(records, records) for records in parsed]


def build_shards(workspace: Workspace, records: ListingRef) -> ListingRef:
    """Take one source from its records, with their topics, to its shards."""
    _, source = workspace.load_listing(records)
    if source.role == "exclude":
        return records
    if workspace.job.record_filters and not find_joint_stage(workspace):  # else `link_sources` has run them
        records = filter_records(workspace, records)
    if workspace.job.needs_word_hashes:
        records = hash_words(workspace, records)
    records = run_stages(workspace, records, before="augment")
    if workspace.job.augment:
        records = augment(workspace, records)
    samples = convert(workspace, records)
    samples = run_stages(workspace, samples, before="tokenize")
    return tokenize(workspace, samples)


def build_round(workspace: Workspace, bundles: Sequence[Bundle]) -> StorePath:
    """Prepare the records of one round from a queue, inside the `train` task, and return their manifest."""
    notes = Notes()
    parts = store_parts(workspace, workspace.job.sources[0], bundles, notes)
    raw = workspace.save_listing(Listing(0, parts, dict(notes), complete=True))
    manifest = select(workspace, build_sources(workspace, [raw])).manifest
    _save_raw(workspace, manifest, [raw])
    return manifest


def _save_raw(workspace: Workspace, manifest: StorePath, raws: Sequence[ListingRef]) -> None:
    pairs = zip(workspace.job.inputs, raws, strict=True)
    sources = [RawSource(source.name, source.reader.name, listing) for source, listing in pairs]
    for path in filter(None, [manifest, find_validation(manifest)]):
        add_raw_sources(path, sources)
