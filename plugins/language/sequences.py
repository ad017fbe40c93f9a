"""Token sequences with a loss weight for each token, held as flat arrays on their way into a shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import Drop, JobError
from headrace.plugin import Tokenized
from headrace.shards.shard import build_list_column, from_numpy, to_narrowest_dtype


def concat_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Concatenate `range(start, start + length)` for each start and length, without a Python loop."""
    ends = np.cumsum(lengths, dtype=np.int64)
    indices: NDArray[np.int64] = np.repeat(starts - ends + lengths, lengths)
    indices += np.arange(len(indices))
    return indices


@dataclass(frozen=True)
class Sequences:
    """Token sequences, end to end. Each becomes one row of a shard."""

    ids: NDArray[Any]
    """The token ids, `[tokens]`."""
    weights: NDArray[Any]
    """The weight of the loss for predicting each token, `[tokens]`. A sequence's first token has 0."""
    lengths: NDArray[np.int64]
    """The length of each sequence."""
    samples: NDArray[np.int64]
    """For each sequence, the index of the sample that it came from."""
    images: Sequence[list[str]] = ()
    """For each sequence, the names of its images in the store. It may be empty if none has an image."""

    @property
    def starts(self) -> NDArray[np.int64]:
        """The index in `ids` at which each sequence starts."""
        return np.cumsum(self.lengths) - self.lengths

    def take(self, starts: NDArray[Any], lengths: NDArray[Any], samples: NDArray[Any]) -> Self:
        """Return these spans of the tokens as new sequences, which belong to `samples` and have no images."""
        indices = concat_ranges(starts, lengths)
        return type(self)(self.ids[indices], self.weights[indices], lengths, samples)

    @classmethod
    def merge(cls, groups: Sequence["Sequences"]) -> "Sequences":
        """Merge groups that are each ordered by sample index into one that is ordered so too."""
        if len(groups) == 1:
            return groups[0]
        columns = zip(*((g.ids, g.weights, g.lengths, g.samples) for g in groups), strict=True)
        ids, weights, lengths, samples = map(np.concatenate, columns)
        unsorted = cls(ids, weights, lengths, samples)
        order = np.argsort(samples, kind="stable")
        images = [names for group in groups for names in group.images or [[]] * len(group.lengths)]
        merged = unsorted.take(unsorted.starts[order], lengths[order], samples[order])
        return replace(merged, images=[images[index] for index in order.tolist()])

    def to_tokenized(
        self,
        drops: Mapping[int, Drop | JobError],
        suspect: bool,
        own_columns: Mapping[str, Any] | None = None,
    ) -> Tokenized:
        """Return the sequences as the rows of a shard, in the narrowest dtypes that hold them.

        `drops` and `suspect` become the fields of `Tokenized` that have those names. `own_columns` are the
        kind's further Arrow columns, with a value for each sequence.
        """
        offsets = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)
        is_target = self.weights != 0
        is_binary = np.array_equal(self.weights, is_target)
        columns = {
            "input_ids": build_list_column(to_narrowest_dtype(self.ids), offsets),
            "loss_weights": build_list_column(
                self.weights.astype(np.uint8 if is_binary else np.float32), offsets
            ),
            "length": from_numpy(self.lengths.astype(np.uint32)),
            "targets": from_numpy(np.add.reduceat(is_target, offsets[:-1], dtype=np.uint32)),
        }
        if any(self.images):
            columns["images"] = pa.array(self.images, pa.list_(pa.string()))
        columns.update(own_columns or {})
        return Tokenized(pa.table(columns), self.samples.tolist(), drops, suspect)
