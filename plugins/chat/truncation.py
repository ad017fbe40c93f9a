"""Maps the replies' character spans to tokens, and truncates sequences to `seq_len` at the end of a reply."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.chat.masks import MaskedText
from headrace.plugins.language.sequences import Sequences
from headrace.tokenizer.encoder import Encoded, Encoder

REPLIES_TRIMMED = "replies lost to that trimming"

Overlong = Literal["trim", "drop", "error"]
"""What to do with a conversation whose replies do not all end within `seq_len`."""


@dataclass(frozen=True)
class ReplyTokens:
    """Tokenized sequences, and the token span of each reply in them. The arrays have shape `[replies]`."""

    encoded: Encoded
    sequence_indices: NDArray[np.int64]
    """The index of each reply's sequence, in ascending order."""
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    """Reply i is `encoded.ids[starts[i] : ends[i]]`."""
    weights: NDArray[np.float32]
    """Each reply's loss weight."""
    images: list[list[list[str]]]
    """For each sequence, its `MaskedText.images`."""


@dataclass(frozen=True)
class Truncation:
    """The result of truncation. Each sequence that is left becomes a row of the shard."""

    sequences: Sequences
    """Each has the images that come before the end of its last kept reply."""
    drops: dict[int, Drop | JobError]
    """By sample index, why a sample has no row."""
    rows: NDArray[np.intp]
    """For each row, the index of the input sequence that it came from."""
    reply_counts: NDArray[np.intp]
    """For each row, how many replies it keeps. These are always the leading ones."""


def locate_replies(encoder: Encoder, encoded: Encoded, masked: list[MaskedText]) -> ReplyTokens:
    """Convert the replies' character spans to token spans. `encoded` holds the texts of `masked`."""
    spans = [(index, start, end) for index, sequence in enumerate(masked) for start, end, _ in sequence.spans]
    char_spans = np.array(spans, np.int64).reshape(-1, 3)
    weights = np.array([weight for sequence in masked for _, _, weight in sequence.spans], np.float32)
    sequence_indices = char_spans[:, 0]
    starts, ends = encoder.token_spans([sequence.text for sequence in masked], encoded, char_spans).T
    starts = np.maximum(starts, encoded.offsets[sequence_indices] + 1)  # nothing predicts a first token
    return ReplyTokens(encoded, sequence_indices, starts, ends, weights, [each.images for each in masked])


def truncate(
    marked: ReplyTokens, samples: NDArray[np.int64], seq_len: int, overlong: Overlong, notes: Notes
) -> Truncation:
    """Truncate the sequences to `seq_len`, and give each token its loss weight.

    `samples`, of shape `[sequences]` and ascending, holds the sample that each sequence belongs to. A reply
    is never cut: a sequence that is too long ends after its last reply that fits, and is removed if none
    does. Unless `overlong` is "trim", one reply that does not fit removes all sequences of its sample.
    """
    encoded = marked.encoded
    sequence_starts = encoded.offsets[:-1]
    reply_sequences = marked.sequence_indices
    reply_samples = samples[reply_sequences]

    reply_ends = marked.ends - sequence_starts[reply_sequences]  # [replies], counted within the sequence
    is_kept = reply_ends <= seq_len
    overlong_samples = np.unique(reply_samples[~is_kept])
    if overlong != "trim":
        is_kept &= ~np.isin(reply_samples, overlong_samples)
    last_kept_ends = np.zeros(len(samples), np.int64)  # [sequences], 0 where no reply is kept
    np.maximum.at(last_kept_ends, reply_sequences[is_kept], reply_ends[is_kept])
    full_lengths = np.diff(encoded.offsets)
    lengths = np.where((full_lengths <= seq_len) & (last_kept_ends > 0), full_lengths, last_kept_ends)

    dropped_samples = np.setdiff1d(overlong_samples, samples[lengths > 0])
    trimmed_count = len(overlong_samples) - len(dropped_samples)
    notes["conversations trimmed to the turns that fit seq_len"] += trimmed_count
    notes[REPLIES_TRIMMED] += int((~is_kept & ~np.isin(reply_samples, dropped_samples)).sum())
    drops: dict[int, Drop | JobError] = {}
    for sample in dropped_samples.tolist():
        first, end = np.searchsorted(reply_samples, [sample, sample + 1])
        drops[sample] = _too_long_error(reply_ends[first:end], seq_len, overlong)

    # The tokens alternate between a run of context and a reply.
    edges = np.column_stack([marked.starts, marked.ends])[is_kept].ravel()
    run_weights = np.zeros(len(edges) + 1, np.uint8 if (marked.weights == 1).all() else np.float32)
    run_weights[1::2] = marked.weights[is_kept]
    weights = np.repeat(run_weights, np.diff(edges, prepend=0, append=len(encoded.ids)))
    sequences = Sequences(encoded.ids, weights, lengths, samples)
    rows = np.flatnonzero(lengths)
    if int(lengths.sum()) != len(encoded.ids):
        sequences = sequences.take(sequence_starts[rows], lengths[rows], samples[rows])
    reply_counts = np.bincount(reply_sequences[is_kept], minlength=len(samples))[rows]
    images = [
        marked.images[row][count - 1] if marked.images[row] else []
        for row, count in zip(rows.tolist(), reply_counts.tolist(), strict=True)
    ]
    return Truncation(replace(sequences, images=images), drops, rows, reply_counts)


def _too_long_error(reply_ends: NDArray[np.int64], seq_len: int, overlong: Overlong) -> Drop | JobError:
    """Return the drop, or with `overlong: error` the error, for a sample with these reply ends."""
    if overlong == "trim":
        cause = f"its first reply ends at token {reply_ends.min()}, and seq_len is {seq_len}"
    else:
        cause = f"it ends at token {reply_ends.max()}, and seq_len is {seq_len}"
    if overlong == "error":
        return JobError(f"{cause}. Raise `seq_len`, or set `overlong` to trim or drop.")
    return Drop("too long", cause)
