"""Runs a causal language model on micro-batches, and gives the logprobs of their targets."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from headrace.causal.forward import Forward, ForwardOutput
from headrace.causal.micro_batch import MicroBatch
from headrace.errors import JobError
from headrace.models.memory import MAX_LOGITS_PER_CHUNK
from headrace.models.precision import autocast
from headrace.parallel.fsdp import allows_unused_weights
from headrace.plugin.learner import Setup
from headrace.plugins.images.decoding import decode_image
from headrace.plugins.images.processor import Processor
from headrace.plugins.language.cross_entropy import cross_entropy
from headrace.plugins.language.cutting import StepCutter
from headrace.plugins.language.rows import SEQUENCE_COLUMN, TokenSequence, join_sequences

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predictions:
    """A pass up to the LM head. Its logits, by far its largest tensor, are computed a chunk at a time."""

    runner: "ModelRunner"
    output: ForwardOutput
    chunks: list[Tensor]
    """`output.values` in pieces. Each is detached, so that a backward pass stops there."""
    labels: Sequence[Tensor]
    """The targets of each chunk."""
    temperature: float

    def iter_cross_entropies(self) -> Iterator[Tensor]:
        """Yield the float32 cross-entropy of each chunk's targets, computing its logits only when asked."""
        for chunk, labels in zip(self.chunks, self.labels, strict=True):
            yield cross_entropy(self._compute_logits(chunk), labels, in_place=self.runner.overwrites_logits)

    @torch.no_grad()
    def compute_logprobs(self) -> Tensor:
        """Return the logprob of each target, `[targets]`, without a graph."""
        return -torch.cat(list(self.iter_cross_entropies()))

    @torch.no_grad()
    def compute_logprobs_and_entropies(self) -> tuple[Tensor, Tensor]:
        """Also return the entropy of the distribution that each target is drawn from."""
        logprobs, entropies = [], []
        for chunk, labels in zip(self.chunks, self.labels, strict=True):
            values = self._compute_logits(chunk)
            values = torch.log_softmax(
                values, 1, torch.float32, out=values if self.runner.overwrites_logits else None
            )
            logprobs.append(values.gather(1, labels[:, None])[:, 0])
            entropies.append(torch.special.entr(values.exp_(), out=values).sum(1))
            del values
        return torch.cat(logprobs), torch.cat(entropies)

    def _compute_logits(self, chunk: Tensor) -> Tensor:
        forward = self.runner.forward
        with self.runner.autocast():
            logits: Tensor = forward.head(chunk) if forward.has_plain_head else chunk
        return logits if self.temperature == 1 else logits.float() / self.temperature


class ModelRunner:
    """A loaded model, with what it takes to run it on packed samples and prefix trees."""

    def __init__(self, model: Any, processor: Processor | None, setup: Setup, *, needs_trees: bool) -> None:
        self.model = model
        self._processor = processor
        self._setup = setup
        self._needs_trees = needs_trees

    @cached_property
    def forward(self) -> Forward:
        """The model's forward pass. Creating it runs a few small passes."""
        manifest = self._setup.manifest
        seq_len = manifest.recipes[manifest.kind].get("seq_len", manifest.capacity)
        with torch.random.fork_rng([]):  # what the probe draws must not shift the step's own random numbers
            forward = Forward(self.model, seq_len, needs_trees=self._needs_trees)
        if self._setup.purpose == "train":
            log.info("%s", forward)
        return forward

    @cached_property
    def cutter(self) -> StepCutter:
        token_id = self._processor.token_id if self._processor else None
        # Under FSDP, checking a tree with images would run passes on this rank alone.
        is_safe = False if self._setup.is_sharded else None
        return StepCutter(self.forward, self._setup.device, self._add_images, token_id, is_safe)

    @property
    def overwrites_logits(self) -> bool:
        """Whether a chunk's logprobs take the place of its logits, so that twice as many fit."""
        is_cpu = self._setup.device.type == "cpu"
        return is_cpu and self._setup.load_options.dtype == torch.float32 and self.forward.has_plain_head

    @contextmanager
    def autocast(self) -> Iterator[None]:
        with autocast(self._setup.device, self._setup.load_options.dtype):
            yield

    def predict(self, micro_batch: MicroBatch, temperature: float = 1.0) -> Predictions:
        """Run the model up to its LM head. Call this, and any backward pass, inside `forward.attention`.

        A model that changes its logits after the head must compute them all here. The chunks are then slices
        of those logits.
        """
        forward = self.forward
        with self.autocast():
            output = forward(self._add_images(micro_batch), return_hidden=forward.has_plain_head)
        vocab_size = self.model.get_input_embeddings().weight.shape[0]
        max_logits = MAX_LOGITS_PER_CHUNK[self._setup.device.type] * (2 if self.overwrites_logits else 1)
        size = max(max_logits // vocab_size, 1)
        chunks = [chunk.detach().requires_grad_(chunk.requires_grad) for chunk in output.values.split(size)]
        labels = micro_batch.input_ids[micro_batch.target_indices].split(size)
        return Predictions(self, output, chunks, labels, temperature)

    def iter_logprobs(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, is_collective: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each sequence's index and its targets' logprobs, on the CPU and in any order.

        No graph is kept. Pass `is_collective` within a training step, in which all ranks call this.
        """
        setup, micro_batches = self._setup, []
        if sequences:
            micro_batches = self.cutter.cut_samples(join_sequences(sequences, setup.device), setup.passes)
        dummy_passes = setup.ranks.lacking(len(micro_batches)) if is_collective else 0
        for micro_batch in micro_batches:
            if is_collective:
                self.begin_pass(micro_batch)
            with torch.no_grad(), self.forward.attention(micro_batch):
                logprobs = self.predict(micro_batch, temperature).compute_logprobs().cpu()
            owners = micro_batch.columns[SEQUENCE_COLUMN][micro_batch.target_indices]
            indices, counts = owners.unique_consecutive(return_counts=True)
            yield from zip(indices.tolist(), logprobs.split(counts.tolist()), strict=True)
        for _ in range(dummy_passes):
            with torch.no_grad(), self.run_dummy_pass():
                pass

    def begin_pass(self, micro_batch: MicroBatch) -> None:
        """Note the size of a step's next pass, which shrinks if memory runs out."""
        tokens, is_divisible = len(micro_batch.computed_ids), len(micro_batch.lengths) > 1
        self._setup.passes.begin(self.model, tokens, is_divisible=is_divisible)

    @contextmanager
    def run_dummy_pass(self) -> Iterator[Tensor]:
        """Give a loss of 0 that depends on the model, for a rank that has fewer passes than another."""
        ids = torch.arange(2, device=self._setup.device)
        dummy = MicroBatch(input_ids=ids, weights=ids, lengths=[2])
        with self.forward.attention(dummy):
            with self.autocast():
                logits = self.forward(dummy).values
            yield logits.sum() * 0

    def close(self) -> None:
        """Let go of the model, though others may still refer to this runner."""
        vars(self).clear()

    def load_image_inputs(self, names: Sequence[str], input_ids: Tensor) -> dict[str, Tensor]:
        """Read images from the store, and return the model's keyword arguments for them."""
        assert self._processor is not None
        images = [decode_image(bytes(self._setup.store.get(name))) for name in names]
        return self._processor.build_inputs(images, input_ids)

    def _add_images(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return the micro-batch with the model's inputs for its images."""
        paths = micro_batch.computed_images(self._processor.token_id) if self._processor else []
        if not paths:
            return micro_batch
        if self._setup.is_sharded and not allows_unused_weights():
            raise JobError(
                f"train.parallel: fsdp with images needs torch 2.13, and this is {torch.__version__}."
            )
        inputs = self.load_image_inputs([path.name for path in paths], micro_batch.computed_ids)
        return replace(micro_batch, image_inputs=inputs)
