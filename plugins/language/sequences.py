"""Token sequences with a loss weight for each token, held as flat arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import Drop, JobError
from headrace.plugin import Tokenized
from headrace.shards.shard import from_numpy, to_narrowest_dtype, token_column


def ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """The numbers of each range(start, start + length), joined."""
    ends = np.cumsum(lengths, dtype=np.int64)
    numbers: NDArray[np.int64] = np.repeat(starts - ends + lengths, lengths)
    numbers += np.arange(len(numbers))
    return numbers


@dataclass(frozen=True)
class Sequences:
    ids: NDArray[Any]
    weights: NDArray[Any]
    """A token's weight is that of predicting it, so a sequence's first token has none."""
    lengths: NDArray[np.int64]
    samples: NDArray[np.int64]
    """For each sequence, the sample that it came from."""
    images: Sequence[list[str]] = ()
    """For each sequence, its images in the store. Or nothing."""

    @property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, starts: NDArray[Any], lengths: NDArray[Any], samples: NDArray[Any]) -> Self:
        places = ranges(starts, lengths)
        return type(self)(self.ids[places], self.weights[places], lengths, samples)

    @classmethod
    def merge(cls, groups: Sequence["Sequences"]) -> "Sequences":
        """Joins groups, in the order of their samples."""
        if len(groups) == 1:
            return groups[0]
        columns = zip(*((g.ids, g.weights, g.lengths, g.samples) for g in groups), strict=True)
        ids, weights, lengths, samples = map(np.concatenate, columns)
        joined = cls(ids, weights, lengths, samples)
        order = np.argsort(joined.samples, kind="stable")
        images = [names for group in groups for names in group.images or [[]] * len(group.lengths)]
        merged = joined.take(joined.starts[order], joined.lengths[order], joined.samples[order])
        return replace(merged, images=[images[place] for place in order.tolist()])

    def tokenized(self, drops: Mapping[int, Drop | JobError], suspect: bool) -> Tokenized:
        offsets = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)
        trained = self.weights != 0
        plain = np.array_equal(self.weights, trained)
        columns = {
            "input_ids": token_column(to_narrowest_dtype(self.ids), offsets),
            "loss_weights": token_column(self.weights.astype(np.uint8 if plain else np.float32), offsets),
            "length": from_numpy(self.lengths.astype(np.uint32)),
            "targets": from_numpy(np.add.reduceat(trained, offsets[:-1], dtype=np.uint32)),
        }
        if any(self.images):
            columns["images"] = pa.array(self.images, pa.list_(pa.string()))
        return Tokenized(pa.table(columns), self.samples.tolist(), drops, suspect)
