"""Cuts encoded examples into the rows of a shard."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from headrace.plugin import Drop, Notes, Tokenized
from headrace.plugins.language.sequences import Sequences, ranges
from headrace.plugins.music import encoding
from headrace.plugins.music.settings import MusicOptions
from headrace.shards.shard import from_numpy, token_column
from headrace.store.hashing import digest

Describe = Callable[[Sequence[str]], list[NDArray[np.uint32]]]


class Encoded(Struct, array_like=True, gc=False):
    id: str
    description: str
    tokens: bytes
    """The events, as little-endian uint16."""


def tokenize(
    samples: list[Encoded], seq_len: int, options: MusicOptions, describe: Describe, notes: Notes
) -> Tokenized:
    drops: dict[int, Drop] = {}
    ids, states, weights = [np.empty(0, np.uint16)], [np.empty((0, 8), np.uint8)], [np.empty(0, bool)]
    owners, offsets, lengths, hashes = [], [], [], []
    for number, sample in enumerate(samples):
        tokens = np.frombuffer(sample.tokens, "<u2")
        if not options.min_len <= len(tokens) <= (options.max_len or len(tokens)):
            reason = "shorter than min_len" if len(tokens) < options.min_len else "longer than max_len"
            drops[number] = Drop(reason, f"{sample.id} has {len(tokens)} tokens")
            continue
        if len(tokens) > seq_len and options.overflow == "cut":
            notes.update({"examples cut to seq_len": 1, "tokens lost to that cut": len(tokens) - seq_len})
            tokens = tokens[:seq_len]
        notes["examples continued in further samples"] += len(tokens) > seq_len
        # Samples overlap by one token, so each target is trained once and has a context.
        starts = np.arange(0, len(tokens) - 1, seq_len - 1)
        sizes = np.minimum(len(tokens) - starts, seq_len)
        places, channels = ranges(starts, sizes), encoding.channels(tokens)
        trained = encoding.trained(tokens, channels)[places]
        trained[np.cumsum(sizes) - sizes] = False
        ids.append(tokens[places])
        states.append(channels[places])
        weights.append(trained)
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            own = slice(start, start + size)
            hashes.append(
                digest(
                    b"%d " % size
                    + tokens[own].tobytes()
                    + channels[own].tobytes()
                    + sample.description.encode()
                )
            )
            owners.append(number)
            offsets.append(start)
            lengths.append(size)

    sequences = Sequences(
        np.concatenate(ids), np.concatenate(weights), np.array(lengths, np.int64), np.array(owners, np.int64)
    )
    result, described = (
        sequences.tokenized(drops, False),
        describe([sample.description for sample in samples]),
    )
    columns = {
        "channels": token_column(
            np.concatenate(states).ravel(), 8 * np.cumsum([0, *lengths], dtype=np.int64)
        ),
        "offset": from_numpy(np.array(offsets, np.uint32)),
        "hash": pa.array(hashes, pa.string()),
        "id": pa.array([samples[n].id for n in owners], pa.string()),
        "description": pa.array([samples[n].description for n in owners], pa.large_string()),
        "description_ids": pa.array([described[n] for n in owners], pa.large_list(pa.uint32())),
    }
    for name, column in columns.items():
        result.table = result.table.append_column(name, column)
    return result
