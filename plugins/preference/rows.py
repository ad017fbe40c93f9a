"""The rows of a preference shard. Each holds one sample's sequences end to end, the chosen ones first."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plugin import Drop, Tokenized
from headrace.plugins.language.sequences import Sequences
from headrace.plugins.preference.records import EQUAL_REPLIES, RenderedComparison
from headrace.shards import Shard

# What a row has beside the columns of a chat.
_SCHEMA = pa.schema(
    {
        "sequence_lengths": pa.list_(pa.uint32()),
        "chosen_sequences": pa.uint32(),
        "longest": pa.uint32(),
        "image_counts": pa.list_(pa.uint32()),
        "prompt_images": pa.uint32(),
    }
)


class StoredSequence(NamedTuple):
    """A conversation through the stop token of its last reply."""

    ids: NDArray[Any]
    is_target: NDArray[np.bool_]
    is_chosen: bool
    images: list[str]
    prompt_images: list[str]

    @property
    def reply_start(self) -> int:
        return int(self.is_target.argmax())


def build_rows(
    samples: list[RenderedComparison],
    sequences: Sequences,
    drops: dict[int, Drop | JobError],
    capacity: int,
    *,
    has_mismatch: bool,
) -> Tokenized:
    """Join the sequences of each sample. A sample must have all of its sequences or none."""
    starts, kept_samples, kept, images = sequences.starts, [], [], []
    columns: list[dict[str, Any]] = []
    # What a template puts after the last stop token predicts nothing.
    targets = np.flatnonzero(sequences.weights)
    lengths = targets[np.searchsorted(targets, starts + sequences.lengths) - 1] + 1 - starts
    for sample, members in groupby(range(len(starts)), lambda index: int(sequences.samples[index])):
        indices, chosen_count = list(members), len(samples[sample].chosen)
        tokens = [
            sequences.ids[starts[index] : starts[index] + lengths[index]].tobytes() for index in indices
        ]
        own_lengths = lengths[indices].tolist()
        if tokens[:chosen_count] == tokens[chosen_count:]:
            drops[sample] = Drop(EQUAL_REPLIES, "the chat template renders both replies alike")
        elif sum(own_lengths) > capacity:
            drops[sample] = Drop("too long", f"its turns take {sum(own_lengths)} tokens, over twice seq_len")
        else:
            first = (samples[sample].chosen or samples[sample].rejected)[0]
            kept_samples.append(sample)
            kept += indices
            images.append([name for index in indices for name in sequences.images[index]])
            columns.append(
                {
                    "sequence_lengths": own_lengths,
                    "chosen_sequences": chosen_count,
                    "longest": max(own_lengths),
                    "image_counts": [len(sequences.images[index]) for index in indices],
                    "prompt_images": len(first.images[0]) if first.images else 0,
                }
            )
    taken = sequences.take(starts[kept], lengths[kept], sequences.samples[kept])
    row_lengths = np.array([sum(each["sequence_lengths"]) for each in columns], np.int64)
    rows = Sequences(taken.ids, taken.weights, row_lengths, np.array(kept_samples, np.int64), images)
    table = pa.Table.from_pylist(columns, _SCHEMA)
    return rows.to_tokenized(drops, has_mismatch, {name: table[name] for name in table.column_names})


def read_sequences(shard: Shard, index: int) -> list[StoredSequence]:
    """Return the sequences of a shard's row."""
    bounds = np.cumsum(shard.tokens("sequence_lengths", index), dtype=np.int64)[:-1]
    ids, weights = (np.split(shard.tokens(name, index), bounds) for name in ("input_ids", "loss_weights"))
    chosen_count, prompt_images = (
        int(shard.column(name)[index]) for name in ("chosen_sequences", "prompt_images")
    )
    names, sequences = shard.strings("images", index), []
    for number, count in enumerate(shard.tokens("image_counts", index).tolist()):
        images, names = names[:count], names[count:]
        sequences.append(
            StoredSequence(
                ids[number], weights[number] != 0, number < chosen_count, images, images[:prompt_images]
            )
        )
    return sequences
