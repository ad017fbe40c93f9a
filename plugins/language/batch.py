"""The batch of the chat and text kinds."""

from torch import Tensor

from headrace.causal.batch import PackedBatch

IGNORE_INDEX = -100
"""The label of a token that is not trained, as PyTorch's `cross_entropy` and `transformers` expect it."""


class LanguageBatch(PackedBatch):
    """One rank's rows of a step.

    `PackedBatch` documents `input_ids`, `loss_weights`, `lengths`, `denominator` and `images`.
    """

    position_ids: Tensor
    """Each token's position, int64 `[rows, seq_len]`. It restarts at 0 for each sample, and for padding."""
    labels: Tensor
    """The token ids, not shifted, with `IGNORE_INDEX` where the weight is 0: int64 `[rows, seq_len]`."""
    source: list[int]
    """For each row, the index of its source in the manifest, or -1 for a filler."""
