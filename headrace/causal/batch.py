"""The keys that a batch needs in order to be cut into micro-batches and trained on."""

from pathlib import Path
from typing import NotRequired

from torch import Tensor

from headrace.plans.batch import BatchKeys


class PackedBatch(BatchKeys):
    """One rank's rows of a step. A row holds samples end to end, and then padding."""

    input_ids: Tensor
    """The token ids, int64 `[rows, seq_len]`."""
    loss_weights: Tensor
    """The weight of the loss for predicting each token, float32 `[rows, seq_len]`. The weights are not
    shifted, so they are 0 at a sample's first token, as well as in the padding."""
    lengths: list[list[int]]
    """For each row, the lengths of its samples. A filler row has none."""
    denominator: int
    """The number of trained tokens in the whole step, on all ranks, and at least 1."""
    images: NotRequired[list[list[list[Path]]]]
    """For each row and sample, the files of its images. Chat, text and rollout batches have this key."""
