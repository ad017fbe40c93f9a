"""Cuts a step's rows into the micro-batches that go through the model."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.causal.attention import CannotPackError
from headrace.causal.batch import PackedBatch
from headrace.causal.forward import Forward
from headrace.causal.kernels import is_close
from headrace.causal.micro_batch import MicroBatch, make_micro_batch
from headrace.models.passes import Passes
from headrace.models.placement import computing_in_fp32

log = logging.getLogger(__name__)

_MIN_SAVED_FRACTION = {"cpu": 0.03, "cuda": 0.15}
"""By device type, the share of a step's tokens that prefix trees must save to be worth using."""
_MAX_REPEATED_FRACTION = 0.1
"""The extra tokens that small trees may compute, as a share of what the largest trees compute."""


@dataclass
class StepCutter:
    """Makes micro-batches that each have at least one target."""

    forward: Forward
    device: torch.device
    add_images: Callable[[MicroBatch], MicroBatch]
    image_token_id: int | None
    is_image_sharing_safe: bool | None
    """None until the first tree with images is checked."""

    def cut_step(self, batch: PackedBatch, passes: Passes, columns: Sequence[str] = ()) -> list[MicroBatch]:
        """Return passes within the limits, which are prefix trees where that saves enough work.

        `columns` names the further per-token keys of the batch to take along.
        """
        rows = range(len(batch["lengths"]))
        samples = make_micro_batch(batch, rows, self.device, columns)
        if samples and (trees := self._make_prefix_trees(samples, passes)):
            return trees
        max_tokens = passes.tokens
        # A pass has whole rows if it has room for one.
        count = max_tokens // batch["input_ids"].shape[1] or len(rows)
        return [
            micro_batch
            for start in rows[::count]
            for micro_batch in self.cut_rows(batch, rows[start : start + count], max_tokens, columns)
        ]

    def cut_samples(self, samples: MicroBatch, passes: Passes) -> list[MicroBatch]:
        """Do what `cut_step` does, for samples that are in no rows."""
        return self._make_prefix_trees(samples, passes) or self._split(samples, passes.tokens)

    def cut_rows(
        self, batch: PackedBatch, rows: range, max_tokens: int = sys.maxsize, columns: Sequence[str] = ()
    ) -> list[MicroBatch]:
        """Return the samples of these rows in their order, without prefix trees."""
        samples = make_micro_batch(batch, rows, self.device, columns)
        return self._split(samples, max_tokens) if samples else []

    def _split(self, samples: MicroBatch, max_tokens: int) -> list[MicroBatch]:
        return [each for each in self.forward.split(samples, max_tokens) if len(each.target_indices)]

    def _make_prefix_trees(self, samples: MicroBatch, passes: Passes) -> list[MicroBatch]:
        """Return the samples as prefix trees, or [] if that is unsafe or saves too little."""
        if not self.forward.can_share_prefixes(samples):
            return []
        trees = self._partition(samples, passes)
        saved_fraction = 1 - _count_computed(trees) / len(samples.input_ids)
        if saved_fraction < _MIN_SAVED_FRACTION[self.device.type]:
            return []
        trees = [tree for tree in trees if len(tree.target_indices)]
        image_trees = [tree for tree in trees if any(tree.images)]
        if not image_trees:
            return trees
        if self.is_image_sharing_safe is None:
            largest = max(image_trees, key=lambda tree: len(tree.lengths))
            self.is_image_sharing_safe = self._tree_matches_unbatched(largest)
        return trees if self.is_image_sharing_safe else []

    def _partition(self, samples: MicroBatch, passes: Passes) -> list[MicroBatch]:
        """Return trees of `passes.tokens`, or larger ones if those would compute long prefixes many times."""
        size, max_size = passes.tokens, min(passes.tree_tokens, self.forward.limits.pass_tokens)
        largest = samples.to_prefix_trees(max_size, self.image_token_id)
        while size < max_size:
            trees = samples.to_prefix_trees(size, self.image_token_id)
            if _count_computed(trees) <= (1 + _MAX_REPEATED_FRACTION) * _count_computed(largest):
                return trees
            size *= 2
        return largest

    def _tree_matches_unbatched(self, tree: MicroBatch) -> bool:
        """Return whether a prefix tree with images gives the output of its samples run one at a time.

        Models position and mask image tokens in their own ways, and the probe of `Forward` has no images.
        """
        forward = self.forward

        def run(micro_batch: MicroBatch) -> Tensor:
            with forward.attention(micro_batch), computing_in_fp32(forward.model):
                return forward(self.add_images(micro_batch), return_hidden=forward.has_plain_head).values

        with suppress(CannotPackError, RuntimeError, TypeError, ValueError, IndexError):
            expected = torch.cat([run(sample) for sample in tree.unbatch() if len(sample.target_indices)])
            if is_close(run(tree), expected):
                return True
        log.info("This model cannot share the prefixes of samples with images.")
        return False


def _count_computed(trees: list[MicroBatch]) -> int:
    return sum(len(tree.computed_ids) for tree in trees)
