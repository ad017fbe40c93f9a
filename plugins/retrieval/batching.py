"""The `batches` stage: decides what depends on a sample's file: its in-batch rule, bucket and batch size."""

from collections import Counter
from pathlib import PurePosixPath

from headrace.plugin import Notes
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.source_data import Contents
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached

_OWN_GROUP_ONLY = "no_in_batch_neg"
DROPPED = -1
"""The bucket of samples whose file is too small to keep."""


def batches(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    files = [[origin.file for origin in part.origins] for part in listing.parts]
    values = contents.settings.model_dump(include={"batching", "small_sources"})
    options = contents.options.no_in_batch_neg, contents.options.batch_size
    settings = (
        "batches",
        contents.source.name,
        contents.source.weight is None,
        contents.share,
        files,
        values,
        options,
    )
    return run_cached(workspace, listing, settings, lambda: _arrange(contents))


def _arrange(contents: Contents) -> StageOutput:
    settings, options, source = contents.settings, contents.options, contents.source
    training = set(map(id, contents.training))
    sizes = Counter(file for sample, file in contents.with_files() if id(sample) in training)
    small = {
        file for file, size in sizes.items() if settings.small_sources and size < settings.small_sources.below
    }
    named = {file: _is_named_so(file) for file in {file for _, file in contents.with_files()}}

    notes = Notes()
    for sample, file in contents.with_files():
        sample.in_batch = not (options.no_in_batch_neg or named[file])
        data_type, rows = sample.group.data_type, options.batch_size or sample.group.batch_size
        if settings.batching == "mixed":
            notes["batch sizes ignored, since batches are mixed"] += bool(rows)
        elif file in small and id(sample) in training:
            assert settings.small_sources is not None
            merge = settings.small_sources.policy == "merge"
            notes["groups of small files, batched together"] += merge
            # Weighted sources cycle apart, so each merges only its own files.
            sample.bucket = (
                _bucket("small", sample.in_batch, source.weight and source.name) if merge else DROPPED
            )
        else:
            sample.batch_rows, sample.batch_divisor = rows, 2 if data_type.startswith("symmetric") else 1
            within = sample.bucket if settings.batching == "clustered" else file
            sample.bucket = _bucket(source.name, within, data_type, rows, sample.in_batch)
    return StageOutput(data=contents.save(), notes=dict(notes))


def _is_named_so(file: str) -> bool:
    names = PurePosixPath(file).parts
    return any(name.endswith(_OWN_GROUP_ONLY) or f"{_OWN_GROUP_ONLY}." in name for name in names)


def _bucket(*traits: object) -> int:
    return text_key(repr(traits)) >> 1
