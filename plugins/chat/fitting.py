"""Gives rendered conversations their per-token weights, and fits them into `seq_len`."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.chat.masks import Masked
from headrace.plugins.language.sequences import Sequences, ranges
from headrace.tokenizer.encoder import Encoded, Encoder

Overlong = Literal["trim", "drop", "error"]


def fit(
    encoder: Encoder,
    encoded: Encoded,
    masked: list[Masked],
    samples: NDArray[np.int64],
    seq_len: int,
    overlong: Overlong,
    notes: Notes,
) -> tuple[Sequences, dict[int, Drop | JobError]]:
    """`samples` says which conversation each of `masked` belongs to. A reply is kept whole or not at all."""
    characters = np.array([(n, a, b) for n, each in enumerate(masked) for a, b, _ in each.spans], np.int64)
    values = np.array([weight for each in masked for _, _, weight in each.spans], np.float32)
    owners = characters[:, 0]
    starts, ends = encoder.token_spans([each.text for each in masked], encoded, characters).T
    firsts, lengths = encoded.offsets[:-1], np.diff(encoded.offsets)
    starts = np.maximum(starts, firsts[owners] + 1)

    needs = ends - firsts[owners]
    fits = needs <= seq_len
    cut = np.unique(samples[owners[~fits]])
    if overlong != "trim":
        fits &= ~np.isin(samples[owners], cut)
    fitting = np.zeros(len(masked), np.int64)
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
    weights[ranges(starts[fits], sizes)] = np.repeat(values[fits], sizes)
    whole = Sequences(encoded.ids, weights, lengths, samples)
    if int(lengths.sum()) == len(encoded.ids):
        return whole, drops
    kept = lengths > 0
    return whole.take(firsts[kept], lengths[kept], samples[kept]), drops
