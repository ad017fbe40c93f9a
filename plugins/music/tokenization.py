"""Cuts encoded examples into the rows of a shard, each of at most `seq_len` tokens."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from headrace.plugin import Drop, Notes, Tokenized
from headrace.plugins.language.sequences import Sequences, concat_ranges
from headrace.plugins.music.encoding import compute_loss_mask, compute_state_channels
from headrace.plugins.music.settings import MusicOptions
from headrace.plugins.music.vocabulary import NUM_STATE_CHANNELS
from headrace.shards.shard import build_list_column, from_numpy
from headrace.store.hashing import digest


class EncodedExample(Struct, array_like=True, gc=False):
    """The sample type of the music kind: a full example as event tokens, before it is cut to `seq_len`."""

    id: str
    description: str
    tokens: bytes
    """The event tokens, as little-endian uint16."""


def tokenize(
    examples: list[EncodedExample],
    seq_len: int,
    options: MusicOptions,
    tokenize_descriptions: Callable[[Sequence[str]], list[NDArray[np.uint32]]],
    notes: Notes,
) -> Tokenized:
    """Apply the length limits, and give each example one row, or several if it is longer than `seq_len`.

    Consecutive rows of an example overlap by one token, which is not trained in the later row. So each target
    is trained once, and has a token to be predicted from. The state channels are computed before the cut, so
    a later row still knows its bar, its instrument and its distance from the anchor.

    Beside the columns of a language shard, a row has `channels` (`[tokens, 8]`, flattened), `offset` (of its
    first token in the example), `hash`, `id`, `description` and `description_ids`.
    """
    drops: dict[int, Drop] = {}
    # One array for each example, after an empty one that lets them concatenate when all are dropped.
    token_arrays = [np.empty(0, np.uint16)]
    state_arrays = [np.empty((0, NUM_STATE_CHANNELS), np.uint8)]
    mask_arrays = [np.empty(0, bool)]
    # One entry for each row.
    example_indices, offsets, lengths, hashes = [], [], [], []
    for index, example in enumerate(examples):
        tokens = np.frombuffer(example.tokens, "<u2")
        if not options.min_len <= len(tokens) <= (options.max_len or len(tokens)):
            reason = "shorter than min_len" if len(tokens) < options.min_len else "longer than max_len"
            drops[index] = Drop(reason, f"{example.id} has {len(tokens)} tokens")
            continue
        if len(tokens) > seq_len and options.overflow == "cut":
            notes.update({"examples cut to seq_len": 1, "tokens lost to that cut": len(tokens) - seq_len})
            tokens = tokens[:seq_len]
        notes["examples continued in further samples"] += len(tokens) > seq_len

        row_starts = np.arange(0, len(tokens) - 1, seq_len - 1)
        row_lengths = np.minimum(len(tokens) - row_starts, seq_len)
        token_indices = concat_ranges(row_starts, row_lengths)
        states = compute_state_channels(tokens)
        loss_mask = compute_loss_mask(tokens, states)[token_indices]
        loss_mask[np.cumsum(row_lengths) - row_lengths] = False  # the first token of each row
        token_arrays.append(tokens[token_indices])
        state_arrays.append(states[token_indices])
        mask_arrays.append(loss_mask)
        for start, length in zip(row_starts.tolist(), row_lengths.tolist(), strict=True):
            span = slice(start, start + length)
            content = tokens[span].tobytes() + states[span].tobytes() + example.description.encode()
            hashes.append(digest(b"%d " % length + content))
            example_indices.append(index)
            offsets.append(start)
            lengths.append(length)

    sequences = Sequences(
        np.concatenate(token_arrays),
        np.concatenate(mask_arrays),
        np.array(lengths, np.int64),
        np.array(example_indices, np.int64),
    )
    description_ids = tokenize_descriptions([example.description for example in examples])
    state_offsets = NUM_STATE_CHANNELS * np.cumsum([0, *lengths], dtype=np.int64)
    columns = {
        "channels": build_list_column(np.concatenate(state_arrays).ravel(), state_offsets),
        "offset": from_numpy(np.array(offsets, np.uint32)),
        "hash": pa.array(hashes, pa.string()),
        "id": pa.array([examples[i].id for i in example_indices], pa.string()),
        "description": pa.array([examples[i].description for i in example_indices], pa.large_string()),
        "description_ids": pa.array(
            [description_ids[i] for i in example_indices], pa.large_list(pa.uint32())
        ),
    }
    return sequences.to_tokenized(drops, False, columns)
