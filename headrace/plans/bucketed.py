"""The plan that takes all samples of a step from one bucket, for losses such as in-batch negatives.

The shards give each sample a `bucket` and a batch size. That size is `batch_rows` or, if that is 0, the
loader's `rows_per_step` divided by `batch_divisor`. A bucket uses the size of its first sample. Each epoch:

1. Shuffles the samples within each bucket.
2. Cuts each bucket into batches. Only a bucket's last batch can be short.
3. Shuffles the batches of all buckets together.

Nothing is packed, so each row holds one sample.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, count, islice

import numpy as np
from numpy.typing import NDArray

from headrace.manifest import Manifest
from headrace.plans.mixing import Mixer
from headrace.plans.plan import Plan, PlanOptions, Row
from headrace.plans.seeds import permutation
from headrace.shards.groups import GroupReader
from headrace.store import Store


class _BatchStream:
    """Random access to the batches of one or more sources, which are numbered through endless epochs.

    `groups` pairs each group with its source. Samples are numbered through all groups, in that order.
    """

    def __init__(self, groups: list[tuple[int, GroupReader]], options: PlanOptions) -> None:
        self._groups = groups
        self._options = options
        self.sources = sorted({source for source, _ in groups})
        self._group_offsets = np.cumsum([0, *(len(group.lengths) for _, group in groups)])
        self.num_samples = int(self._group_offsets[-1])
        buckets, batch_rows, divisors = (
            np.concatenate([group.column(name) for _, group in groups])
            for name in ("bucket", "batch_rows", "batch_divisor")
        )
        default_sizes = np.maximum(options.rows_per_step // divisors.astype(np.int64), 1)
        batch_sizes = np.where(batch_rows > 0, batch_rows, default_sizes)

        # A bucket's id is the number of its first sample, so that sorting by id keeps source order.
        _, first_samples, inverse = np.unique(buckets, return_index=True, return_inverse=True)
        self._bucket_ids = first_samples[inverse]
        first_samples.sort()
        bucket_ends = np.cumsum(np.bincount(self._bucket_ids)[first_samples]).tolist()
        bucket_batch_sizes = batch_sizes[first_samples].tolist()
        # Each batch's start and end among the samples, once those are sorted by bucket.
        self._batch_bounds = [
            (start, min(start + size, end))
            for begin, end, size in zip([0, *bucket_ends], bucket_ends, bucket_batch_sizes, strict=False)
            for start in range(begin, end, size)
        ]
        self.num_batches = len(self._batch_bounds)
        self._epoch = -1

    def batch(self, number: int) -> list[Row]:
        """Return the rows of the batch of that number."""
        epoch, batch_in_epoch = divmod(number, self.num_batches)
        if epoch != self._epoch:
            self._enter_epoch(epoch)
        start, end = self._batch_bounds[self._batch_order[batch_in_epoch]]
        rows = []
        for sample in self._samples_by_bucket[start:end]:
            group_index = int(np.searchsorted(self._group_offsets, sample, side="right")) - 1
            source, group = self._groups[group_index]
            members = np.array([sample - self._group_offsets[group_index]])
            rows.append(Row(source, self._options.seed, epoch, group, members))
        return rows

    def _enter_epoch(self, epoch: int) -> None:
        """Shuffle the samples within their buckets, and the order of the batches."""
        samples = self._permute(self.num_samples, epoch, "samples")
        self._samples_by_bucket = samples[np.argsort(self._bucket_ids[samples], kind="stable")]
        self._batch_order = self._permute(self.num_batches, epoch, "batches")
        self._epoch = epoch

    def _permute(self, size: int, *key: object) -> NDArray[np.intp]:
        """Return this stream's permutation for `key`, or the identity if shuffling is off."""
        if not self._options.shuffle:
            return np.arange(size)
        return permutation(size, self._options.seed, self.sources, *key)


class BucketedPlan(Plan):
    """A plan whose steps are each one batch of one bucket, so that their sizes may differ."""

    def __init__(self, store: Store, manifest: Manifest, options: PlanOptions) -> None:
        super().__init__(store, manifest, options)
        streams = self._open_streams()
        self._sources_by_stream = [stream.sources for stream in streams]
        self._batches_per_epoch = [stream.num_batches for stream in streams]
        weights = [Fraction(str(weight or 1)) for weight in self.weights]
        # A weight is a fraction of the samples, so a source with smaller batches gets more batches.
        rates = [
            weight * stream.num_batches / stream.num_samples
            for weight, stream in zip(weights, streams, strict=False)
        ]
        self._mixer = Mixer(rates)
        epochs = options.epochs
        self.num_steps = epochs and self._mixer.length([epochs * size for size in self._batches_per_epoch])

    def epochs_by_source(self, steps: int) -> dict[int, float]:
        streams = zip(
            self._sources_by_stream, self._mixer.counts(steps), self._batches_per_epoch, strict=True
        )
        return {source: batches / size for sources, batches, size in streams for source in sources}

    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        streams = self._open_streams()
        remaining = None if self.num_steps is None else max(self.num_steps - start, 0)
        draws = zip(count(start), self._mixer.draws(start))
        for step, (stream, number) in islice(draws, 0, remaining, stride):
            yield step, streams[stream].batch(number)

    def _global_batch_size(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def _open_streams(self) -> list[_BatchStream]:
        """Open a stream for each weighted source, so that each cycles at its own pace.

        Sources without weights form a single stream, in which they may share buckets.
        """
        groups_by_source = [
            [(source, GroupReader(self.store, group)) for group in groups]
            for source, groups in zip(self.sources, self.groups, strict=True)
        ]
        if any(self.weights):
            return [_BatchStream(groups, self.options) for groups in groups_by_source]
        return [_BatchStream(list(chain.from_iterable(groups_by_source)), self.options)]
