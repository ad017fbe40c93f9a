"""Groups an encoder's inputs into micro-batches of similar length, and pads them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

PASS_TOKENS = {"cpu": 2048, "cuda": 32768}
"""By device type, the size above which a pass gets no faster."""

_MAX_PADDING_FRACTION = 0.25


def split_by_length(
    lengths: Sequence[tuple[int, int]], max_texts: int | None, max_tokens: int
) -> Iterator[list[int]]:
    """Yield the indices of texts in micro-batches. `lengths` has each one's prompt length and whole length.

    The texts are sorted by prompt length and then by length, longest first. A micro-batch ends when:

    - it has `max_texts` texts or, without that limit, it fills `max_tokens`;
    - the next text would need too much padding, unless the micro-batch is still very small; or
    - the next text has another prompt length, since the network takes only one for a batch.
    """
    indices: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if indices:
            prompt_length, width = lengths[indices[0]]
            next_prompt_length, next_length = lengths[index]
            is_full = len(indices) >= (max_texts or max(max_tokens // width, 1))
            is_small = len(indices) * width <= max_tokens // 8
            is_wasteful = width - next_length > _MAX_PADDING_FRACTION * width
            if is_full or (is_wasteful and not is_small) or prompt_length != next_prompt_length:
                yield indices
                indices = []
        indices.append(index)
    if indices:
        yield indices


def pad(sequences: Sequence[NDArray[Any]], value: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sequences as `[texts, longest]` int64, padded at the end, and the mask of their tokens."""
    lengths = torch.tensor(list(map(len, sequences)))
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    padded = torch.full(mask.shape, value)
    padded[mask] = torch.from_numpy(np.concatenate(sequences, dtype=np.int64))
    return padded, mask
