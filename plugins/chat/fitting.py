"""Finds the replies among a rendered conversation's tokens, and fits it into `seq_len`."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.chat.masks import Masked
from headrace.plugins.language.sequences import Sequences, ranges
from headrace.tokenizer.encoder import Encoded, Encoder

Overlong = Literal["trim", "drop", "error"]


@dataclass(frozen=True)
class Marked:
    """Sequences and their replies. Reply i is encoded.ids[starts[i] : ends[i]], of sequence owners[i]."""

    encoded: Encoded
    owners: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class Fitted:
    sequences: Sequences
    drops: dict[int, Drop | JobError]
    rows: NDArray[np.intp]
    """Which of the given sequences are left."""
    replies: NDArray[np.intp]
    """For each of those, how many of its replies are: always the leading ones."""


def locate(encoder: Encoder, encoded: Encoded, masked: list[Masked]) -> Marked:
    spans = [(n, a, b) for n, each in enumerate(masked) for a, b, _ in each.spans]
    characters = np.array(spans, np.int64).reshape(-1, 3)
    weights = np.array([weight for each in masked for _, _, weight in each.spans], np.float32)
    owners = characters[:, 0]
    starts, ends = encoder.token_spans([each.text for each in masked], encoded, characters).T
    return Marked(encoded, owners, np.maximum(starts, encoded.offsets[owners] + 1), ends, weights)


def fit(marked: Marked, samples: NDArray[np.int64], seq_len: int, overlong: Overlong, notes: Notes) -> Fitted:
    """`samples` says which conversation each sequence belongs to. A reply is kept whole or not at all."""
    encoded, owners, starts, ends = marked.encoded, marked.owners, marked.starts, marked.ends
    firsts, lengths = encoded.offsets[:-1], np.diff(encoded.offsets)
    needs = ends - firsts[owners]
    fits = needs <= seq_len
    cut = np.unique(samples[owners[~fits]])
    if overlong != "trim":
        fits &= ~np.isin(samples[owners], cut)
    fitting = np.zeros(len(samples), np.int64)
    np.maximum.at(fitting, owners[fits], needs[fits])
    lengths = np.where((lengths <= seq_len) & (fitting > 0), lengths, fitting)

    lost = np.setdiff1d(cut, samples[lengths > 0])
    notes["conversations trimmed to the turns that fit seq_len"] += len(cut) - len(lost)
    notes["replies lost to that trimming"] += int((~fits & ~np.isin(samples[owners], lost)).sum())
    drops: dict[int, Drop | JobError] = {}
    for sample in lost.tolist():
        mine = needs[slice(*np.searchsorted(owners, np.searchsorted(samples, [sample, sample + 1])))]
        what, size = ("its first reply", mine.min()) if overlong == "trim" else ("it", mine.max())
        cause = f"{what} ends at token {size}, and seq_len is {seq_len}"
        error = JobError(f"{cause}. Raise `seq_len`, or set `overlong` to trim or drop.")
        drops[sample] = error if overlong == "error" else Drop("too long", cause)

    weights = np.zeros(len(encoded.ids), np.float32)
    sizes = (ends - starts)[fits]
    weights[ranges(starts[fits], sizes)] = np.repeat(marked.weights[fits], sizes)
    sequences, rows = Sequences(encoded.ids, weights, lengths, samples), np.flatnonzero(lengths)
    if int(lengths.sum()) != len(encoded.ids):
        sequences = sequences.take(firsts[rows], lengths[rows], samples[rows])
    return Fitted(sequences, drops, rows, np.bincount(owners[fits], minlength=len(samples))[rows])


def with_images(fitted: Fitted, masked: list[Masked]) -> list[list[str]]:
    """For each row, the images that stand before its last reply."""
    left = zip(fitted.rows.tolist(), fitted.replies.tolist(), strict=True)
    return [masked[row].images[replies - 1] if masked[row].images else [] for row, replies in left]
