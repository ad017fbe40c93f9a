"""The `batches` stage: sets each sample's bucket, its batch size, and whether it has in-batch negatives.

These depend on the sample's file, which `Kind.convert` does not see. `headrace.plans.bucketed` later takes
each step from one bucket.
"""

from collections import Counter
from pathlib import PurePosixPath

from headrace.plugin import Notes
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.source_data import SourceData
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached

DROPPED_BUCKET = -1
"""The bucket of samples whose file is too small to keep. `rows.tokenize` drops them."""

_NO_IN_BATCH_SUFFIX = "no_in_batch_neg"


def assign_buckets(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `batches` stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    cache_key = (
        "batches",
        data.source.name,
        data.source.weight is None,
        data.split_key,
        [[origin.file for origin in part.origins] for part in listing.parts],
        data.settings.model_dump(include={"batching", "small_sources"}),
        (data.options.no_in_batch_neg, data.options.batch_size),
    )
    return run_cached(workspace, listing, cache_key, lambda: _assign_buckets(data))


def _assign_buckets(data: SourceData) -> StageOutput:
    settings = data.settings
    train_ids = set(map(id, data.train_samples))
    file_sizes = Counter(file for sample, file in data.samples_with_files() if id(sample) in train_ids)
    small_files = set()
    if settings.small_sources:
        small_files = {file for file, size in file_sizes.items() if size < settings.small_sources.below}
    files = {file for _, file in data.samples_with_files()}
    no_in_batch_files = set(filter(_has_no_in_batch_suffix, files))

    notes = Notes()
    for sample, file in data.samples_with_files():
        sample.in_batch = not (data.options.no_in_batch_neg or file in no_in_batch_files)
        batch_size = data.options.batch_size or sample.group.batch_size
        if settings.batching == "mixed":
            notes["batch sizes ignored, since batches are mixed"] += bool(batch_size)
        elif file in small_files and id(sample) in train_ids:
            assert settings.small_sources is not None
            is_merged = settings.small_sources.policy == "merge"
            notes["groups of small files, batched together"] += is_merged
            if is_merged:
                # Weighted sources cycle independently, so each merges only its own files.
                scope = data.source.weight and data.source.name
                sample.bucket = _hash_bucket("small", sample.in_batch, scope)
            else:
                sample.bucket = DROPPED_BUCKET
        else:
            data_type = sample.group.data_type
            sample.batch_rows = batch_size
            sample.batch_divisor = 2 if data_type.startswith("symmetric") else 1
            # The `cluster` stage has left the number of the sample's cluster in `bucket`.
            origin = sample.bucket if settings.batching == "clustered" else file
            sample.bucket = _hash_bucket(data.source.name, origin, data_type, batch_size, sample.in_batch)
    return StageOutput(data=data.save(), notes=dict(notes))


def _has_no_in_batch_suffix(file: str) -> bool:
    """Return whether the file or one of its folders has FlagEmbedding's suffix, before any extension."""
    names = PurePosixPath(file).parts
    return any(name.endswith(_NO_IN_BATCH_SUFFIX) or f"{_NO_IN_BATCH_SUFFIX}." in name for name in names)


def _hash_bucket(*properties: object) -> int:
    """Return a 63-bit bucket id for the samples that agree in all `properties`."""
    return text_key(repr(properties)) >> 1
