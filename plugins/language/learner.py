"""The learner that trains and evaluates a causal language model on packed rows."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypedDict, cast

import torch
from torch import Tensor
from typing_extensions import TypeVar

from headrace import progress
from headrace.causal.forward import Forward, ForwardOutput
from headrace.causal.micro_batch import MicroBatch
from headrace.errors import JobError
from headrace.models.fusion import fuse_modules
from headrace.models.lora import apply_lora
from headrace.models.memory import MAX_LOGITS_PER_CHUNK
from headrace.models.precision import autocast
from headrace.models.saving import restore_config
from headrace.parallel.fsdp import FsdpLayout, allows_unused_weights
from headrace.plans.plan import Row
from headrace.plugin.examples import Completion, Prompt
from headrace.plugin.learner import Learner, Scoring, Setup, Term
from headrace.plugins.images.decoding import decode_image
from headrace.plugins.language.batch import LanguageBatch
from headrace.plugins.language.cross_entropy import cross_entropy
from headrace.plugins.language.cutting import StepCutter
from headrace.plugins.language.generation import generate
from headrace.plugins.language.model import load_language_model, save_language_model, save_tokenizer
from headrace.tokenizer.encoder import load_encoder
from headrace.tokenizer.vocabulary import load_vocabulary

log = logging.getLogger(__name__)

BatchT = TypeVar("BatchT", bound=LanguageBatch, default=LanguageBatch)


class LossMetrics(TypedDict):
    """The cross-entropy of some held-out tokens. Both values are None if there are no such tokens."""

    loss: float | None
    """The weighted mean over the tokens, in nats."""
    perplexity: float | None
    """exp(loss)."""


class LanguageMetrics(LossMetrics):
    """The result of evaluating a language model, over all sources together and for each."""

    sources: dict[str, LossMetrics]
    """The metrics of each source that has held-out samples, by its name."""


class ObjectiveOutput(NamedTuple):
    """An objective's result for one micro-batch, which is all that the chunked loss needs to know of it."""

    token_loss_grads: Tensor
    """The gradient of the loss with respect to each target's cross-entropy, `[targets]`."""
    metrics: dict[str, Tensor] | None
    """The objective's metrics, `loss` among them, or None if the loss is the weighted cross-entropy."""


class LanguageLearner(Learner[BatchT]):
    """Trains a causal language model on the weighted cross-entropy of its targets, the trained tokens.

    A step is cut into micro-batches, which are prefix trees where that saves enough work. Each goes through
    `_chunked_loss_terms`. For another loss of the targets' logprobs, a subclass overrides
    `_differentiate_loss`, and lists the batch keys that it reads in `token_columns`.
    """

    token_columns: ClassVar[tuple[str, ...]] = ()
    """The per-token keys of a batch that `_differentiate_loss` finds in `MicroBatch.columns`."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model, self._processor = load_language_model(setup)
        self.module = apply_lora(self._model, setup.training.lora)
        if setup.purpose == "train":
            fuse_modules(self._model, is_sharded=setup.is_sharded)
        self._dtype = setup.load_options.dtype

    def terms(self, batch: BatchT) -> Iterator[Term]:
        """Yield the terms of each micro-batch, and then those of the dummy passes that FSDP needs."""
        passes = self._setup.passes
        micro_batches = self._cutter.cut_step(batch, passes)
        dummy_passes = self._setup.ranks.lacking(len(micro_batches))
        for micro_batch in micro_batches:
            passes.begin(
                self._model, len(micro_batch.computed_ids), is_divisible=len(micro_batch.lengths) > 1
            )
            # The caller backpropagates while this generator is suspended, and so inside the block.
            with self._forward.attention(micro_batch):
                yield from self._chunked_loss_terms(micro_batch, batch)
        for _ in range(dummy_passes):
            ids = torch.arange(2, device=self._setup.device)
            dummy = MicroBatch(input_ids=ids, weights=ids, lengths=[2])
            with self._forward.attention(dummy):
                with autocast(self._setup.device, self._dtype):
                    logits = self._forward(dummy).values
                yield Term(logits.sum() * 0)

    def layout(self) -> FsdpLayout:
        """Return how FSDP may shard the model, after probing the model while it is still unsharded."""
        return FsdpLayout(self._forward.model, self._model.get_decoder(), dtype=self._dtype)

    def evaluate(self, scoring: Scoring) -> LanguageMetrics:
        """Return the held-out loss and perplexity, and add each record's loss to `scoring.units`."""
        loss_sums: dict[int, float] = defaultdict(float)  # by source
        weight_sums: dict[int, float] = defaultdict(float)
        loader = scoring.held_out
        with progress.open_bar("evaluate", loader.steps, "step") as bar:
            for loaded_batch, rows in zip(loader, loader.rows(), strict=True):
                batch = self._reweight_for_evaluation(cast(BatchT, loaded_batch))
                for row_index, row in enumerate(rows):
                    for record_id, loss, weight in self._sample_losses(batch, row_index, row):
                        loss_sums[row.source] += loss
                        weight_sums[row.source] += weight
                        scoring.units.add("loss", record_id, loss, weight)
                bar.update()
        sources = loader.plan.sources
        overall = loss_metrics(sum(loss_sums[n] for n in sources), sum(weight_sums[n] for n in sources))
        names = [source.name for source in self._setup.manifest.sources]
        return {**overall, "sources": {names[n]: loss_metrics(loss_sums[n], weight_sums[n]) for n in sources}}

    def complete_prompts(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Completion]]:
        """Yield the model's greedy reply to each prompt, up to a stop token of the chat template."""
        recipe = self._setup.manifest.recipes[self._setup.manifest.kind]
        added_tokens = load_vocabulary(self._setup.store, recipe["vocabulary"]).added
        stop_ids = [added_tokens[token] for token in recipe["stops"]]
        decode = load_encoder(self._setup.store, recipe["vocabulary"]).decode
        for index, ids, is_truncated in generate(
            self._model, self._dtype, prompts, stop_ids, self._load_image_inputs
        ):
            yield index, Completion(decode(ids), is_truncated)

    def save(self, folder: Path) -> None:
        """Write the model and its tokenizer for `from_pretrained`, with any LoRA adapter merged in."""
        save_language_model(self._model, self.module, self._processor, self._setup, folder)

    def publish(self, folder: Path) -> None:
        """Write the current weights. Under LoRA, write only the adapter: a merge cannot be undone exactly."""
        save_tokenizer(self._model, self._processor, self._setup, folder)
        module: Any = self.module
        if self._setup.training.lora:
            module.save_pretrained(folder, save_embedding_layers=False)
        else:
            module.save_pretrained(folder)
            restore_config(self._setup.base_model, folder)

    # What a subclass overrides

    def _differentiate_loss(
        self, micro_batch: MicroBatch, batch: BatchT, compute_logprobs: Callable[[], Tensor]
    ) -> ObjectiveOutput:
        """Return the gradient of the step's loss with respect to each target's cross-entropy.

        `compute_logprobs` returns the targets' logprobs under the model, `[targets]`, without a graph. It
        costs another pass through the LM head, which a loss that is linear in them does not need.
        """
        return ObjectiveOutput(micro_batch.weights[micro_batch.target_indices] / batch["denominator"], None)

    def _reweight_for_evaluation(self, batch: BatchT) -> BatchT:
        """Return a held-out batch with the loss weights that evaluation gives its tokens."""
        return batch

    # The chunked loss

    def _chunked_loss_terms(self, micro_batch: MicroBatch, batch: BatchT) -> Iterator[Term]:
        """Yield a micro-batch's loss as several terms, so that only one chunk of logits exists at a time.

        The logits, `[targets, vocabulary]`, are by far the largest tensor of a pass. The training loop
        backpropagates each term before it asks for the next, which allows this:

        1. Run the model up to its LM head, and split the targets' hidden states into chunks. Each chunk is
           detached, so that a backward pass stops there.
        2. Ask the objective for the gradient of its loss with respect to each target's cross-entropy. The
           loss may couple targets across chunks, as GSPO's does. Given these gradients, chunks are
           independent.
        3. For each chunk, apply the head and yield the cross-entropies, weighted by those gradients. Its
           backward pass adds to the head's gradient, fills `chunk.grad`, and frees the logits.
        4. Yield the hidden states with the chunks' gradients, for the only backward pass through the rest of
           the model.

        A model that changes its logits after the head must compute them all in step 1. The chunks are then
        slices of those logits, and only the float32 cross-entropy is computed by chunk.
        """
        output, chunks = self._forward_to_chunks(micro_batch)
        token_loss_grads, objective_metrics = self._differentiate_loss(
            micro_batch, batch, partial(self._logprobs, micro_batch, chunks)
        )
        grads_by_chunk = token_loss_grads.split(len(chunks[0]))
        for losses, grads in zip(self._cross_entropies(micro_batch, chunks), grads_by_chunk, strict=True):
            loss = losses @ grads
            yield Term(loss, {} if objective_metrics else {"loss": loss.detach()})

        metrics: dict[str, float | Tensor] = {
            "tokens": len(micro_batch.input_ids),
            "computed_tokens": len(micro_batch.computed_ids),
            **(objective_metrics or {}),
        }
        chunk_grads = [chunk.grad for chunk in chunks if chunk.grad is not None]
        router_loss = None
        if chunk_grads and output.router_loss is not None:
            # Each micro-batch counts by its fraction of the step's targets.
            router_loss = output.router_loss * len(token_loss_grads) / batch["denominator"]
            metrics["router_loss"] = router_loss.detach()
        yield Term(router_loss, metrics, [(output.values, torch.cat(chunk_grads))] if chunk_grads else [])

    def _forward_to_chunks(self, micro_batch: MicroBatch) -> tuple[ForwardOutput, list[Tensor]]:
        """Run the model, and return its output together with `output.values` in detached chunks."""
        device = self._setup.device
        with autocast(device, self._dtype):
            output = self._forward(self._add_images(micro_batch), return_hidden=self._forward.has_plain_head)
        vocab_size = self._model.get_input_embeddings().weight.shape[0]
        max_logits = MAX_LOGITS_PER_CHUNK[device.type] * (2 if self._overwrites_logits else 1)
        chunks = output.values.split(max(max_logits // vocab_size, 1))
        return output, [chunk.detach().requires_grad_(chunk.requires_grad) for chunk in chunks]

    def _cross_entropies(self, micro_batch: MicroBatch, chunks: list[Tensor]) -> Iterator[Tensor]:
        """Yield the float32 cross-entropy of each chunk's targets, computing its logits only when asked."""
        labels = micro_batch.input_ids[micro_batch.target_indices].split(len(chunks[0]))
        for chunk, chunk_labels in zip(chunks, labels, strict=True):
            with autocast(self._setup.device, self._dtype):
                logits = self._forward.head(chunk) if self._forward.has_plain_head else chunk
            losses = cross_entropy(logits, chunk_labels, in_place=self._overwrites_logits)
            del logits  # or the suspended generator would keep them
            yield losses

    @property
    def _overwrites_logits(self) -> bool:
        """Whether a chunk's logprobs take the place of its logits, so that twice as many fit."""
        is_cpu = self._setup.device.type == "cpu"
        return is_cpu and self._dtype == torch.float32 and self._forward.has_plain_head

    @torch.no_grad()
    def _logprobs(self, micro_batch: MicroBatch, chunks: list[Tensor]) -> Tensor:
        """Return the logprob of each target under the model, `[targets]`."""
        return -torch.cat(list(self._cross_entropies(micro_batch, chunks)))

    # Micro-batches

    @cached_property
    def _forward(self) -> Forward:
        """The model's forward pass. Creating it runs a few small passes."""
        is_training = self._setup.purpose == "train"
        with torch.random.fork_rng([]):  # what the probe draws must not shift the step's own random numbers
            forward = Forward(self._model, self._setup.manifest.capacity, needs_trees=is_training)
        if is_training:
            log.info("%s", forward)
        return forward

    @cached_property
    def _cutter(self) -> StepCutter:
        token_id = self._processor.token_id if self._processor else None
        # Under FSDP, checking a tree with images would run passes on this rank alone.
        is_safe = False if self._setup.is_sharded else None
        return StepCutter(
            self._forward, self._setup.device, self.token_columns, self._add_images, token_id, is_safe
        )

    def _add_images(self, micro_batch: MicroBatch) -> MicroBatch:
        """Return the micro-batch with the model's inputs for its images."""
        paths = micro_batch.computed_images(self._processor.token_id) if self._processor else []
        if not paths:
            return micro_batch
        if self._setup.is_sharded and not allows_unused_weights():
            raise JobError(
                f"train.parallel: fsdp with images needs torch 2.13, and this is {torch.__version__}."
            )
        inputs = self._load_image_inputs([path.name for path in paths], micro_batch.computed_ids)
        return replace(micro_batch, image_inputs=inputs)

    def _load_image_inputs(self, names: Sequence[str], input_ids: Tensor) -> dict[str, Tensor]:
        """Read images from the store, and return the model's keyword arguments for them."""
        assert self._processor is not None
        images = [decode_image(bytes(self._setup.store.get(name))) for name in names]
        return self._processor.build_inputs(images, input_ids)

    # Evaluation

    def _sample_losses(self, batch: BatchT, row_index: int, row: Row) -> Iterator[tuple[str, float, float]]:
        """Yield the record id, weighted loss sum and weight sum of each of a row's samples with a target."""
        token_losses = []
        for micro_batch in self._cutter.cut_rows(batch, range(row_index, row_index + 1)):
            with self._forward.attention(micro_batch):
                token_losses.append(
                    -self._logprobs(micro_batch, self._forward_to_chunks(micro_batch)[1]).cpu()
                )
        if not token_losses:
            return
        lengths = batch["lengths"][row_index]
        row_weights = batch["loss_weights"][row_index, : sum(lengths)]
        sample_weights = [weights[weights != 0] for weights in row_weights.split(lengths)]
        sample_losses = torch.cat(token_losses).split(list(map(len, sample_weights)))
        for (shard, index), losses, weights in zip(row.samples, sample_losses, sample_weights, strict=False):
            if len(weights):
                yield shard.value("record_id", index).hex(), float(losses @ weights), float(weights.sum())


def loss_metrics(loss_sum: float, weight_sum: float) -> LossMetrics:
    """Return the mean loss and the perplexity, given the sum of the weighted losses and of their weights."""
    if not weight_sum:
        return {"loss": None, "perplexity": None}
    loss = loss_sum / weight_sum
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows near 710
