"""The plan that takes each step from one bucket, for kinds whose samples affect each other in a batch.

Shards give each sample a `bucket` and its batch size: `batch_rows`, or if that is 0, the loader's
`rows_per_step` over `batch_divisor`. Each epoch cuts every bucket into batches, and shuffles the batches.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count, islice

import numpy as np

from headrace.manifest import Manifest
from headrace.plans.mixing import Mixer
from headrace.plans.plan import Plan, PlanOptions, Row
from headrace.plans.seeds import permutation
from headrace.shards.groups import OpenGroup
from headrace.store import Store


class _Stream:
    """The batches of some sources, by number, through endless epochs. Only a bucket's last can be short."""

    def __init__(self, groups: list[tuple[int, OpenGroup]], order: PlanOptions) -> None:
        self._groups, self._order = groups, order
        self.sources = sorted({source for source, _ in groups})
        self._firsts = np.cumsum([0, *(len(group.lengths) for _, group in groups)])
        self.samples = int(self._firsts[-1])
        buckets, rows, divisors = (
            np.concatenate([group.column(name) for _, group in groups])
            for name in ("bucket", "batch_rows", "batch_divisor")
        )
        sizes = np.where(rows > 0, rows, np.maximum(order.rows_per_step // divisors.astype(np.int64), 1))
        _, first, inverse = np.unique(buckets, return_index=True, return_inverse=True)
        self._buckets = first[inverse]  # named by their first sample, which keeps source order
        first.sort()
        ends = np.cumsum(np.bincount(self._buckets)[first]).tolist()
        self._cuts = [
            (start, min(start + size, end))
            for begin, end, size in zip([0, *ends], ends, sizes[first].tolist(), strict=False)
            for start in range(begin, end, size)
        ]
        self.batches = len(self._cuts)
        self._epoch = -1

    def batch(self, number: int) -> list[Row]:
        epoch, within = divmod(number, self.batches)
        seed = self._order.seed
        if epoch != self._epoch:
            samples, batches = (
                permutation(size, seed, self.sources, epoch, name) if self._order.shuffle else np.arange(size)
                for size, name in ((self.samples, "samples"), (self.batches, "batches"))
            )
            self._members = samples[np.argsort(self._buckets[samples], kind="stable")]
            self._epoch, self._turns = epoch, batches
        rows = []
        for sample in self._members[slice(*self._cuts[self._turns[within]])]:
            place = int(np.searchsorted(self._firsts, sample, side="right")) - 1
            source, group = self._groups[place]
            rows.append(Row(source, seed, epoch, group, np.array([sample - self._firsts[place]])))
        return rows


class BucketedPlan(Plan):
    def __init__(self, store: Store, manifest: Manifest, order: PlanOptions) -> None:
        super().__init__(store, manifest, order)
        streams = self._streams()
        self._sizes = [(stream.sources, stream.batches) for stream in streams]
        weights = [Fraction(str(weight or 1)) for weight in self.weights]
        # A weight is a share of samples, so a source with smaller batches gets more of them.
        self._mixer = Mixer([w * s.batches / s.samples for w, s in zip(weights, streams, strict=False)])
        self.length = order.epochs and self._mixer.length([order.epochs * s.batches for s in streams])

    def epochs_by_source(self, steps: int) -> dict[int, float]:
        drawn = zip(self._sizes, self._mixer.counts(steps), strict=True)
        return {source: batches / size for (sources, size), batches in drawn for source in sources}

    def steps(self, start: int, stride: int = 1) -> Iterator[tuple[int, list[Row]]]:
        streams = self._streams()
        left = None if self.length is None else max(self.length - start, 0)
        for step, (stream, number) in islice(zip(count(start), self._mixer.draws(start)), 0, left, stride):
            yield step, streams[stream].batch(number)

    def _width(self, rows: Sequence[Row]) -> int:
        return len(rows)

    def _streams(self) -> list[_Stream]:
        """Weighted sources cycle independently. Others share one stream, and so may share buckets."""
        each = [
            [(source, OpenGroup(self.store, group)) for group in groups]
            for source, groups in zip(self.sources, self.groups, strict=True)
        ]
        joined = each if any(self.weights) else [[pair for pairs in each for pair in pairs]]
        return [_Stream(groups, self.order) for groups in joined]
