"""The learner that trains and evaluates a causal language model on packed rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypedDict, cast

import torch
from torch import Tensor
from typing_extensions import TypeVar

from headrace import progress
from headrace.causal.micro_batch import MicroBatch
from headrace.errors import JobError
from headrace.models.fusion import fuse_modules
from headrace.models.lora import apply_lora
from headrace.models.saving import restore_config
from headrace.parallel.fsdp import FsdpLayout
from headrace.plans.plan import Row
from headrace.plugin.examples import Completion, Prompt
from headrace.plugin.learner import Learner, Scoring, Setup, Term
from headrace.plugin.sampling import Draw
from headrace.plugins.language.batch import LanguageBatch
from headrace.plugins.language.generation import Generator
from headrace.plugins.language.logprobs import ModelRunner, Predictions
from headrace.plugins.language.model import (
    disable_dropout,
    load_language_model,
    save_language_model,
    save_tokenizer,
)
from headrace.scores import Metrics
from headrace.tokenizer.encoder import load_encoder
from headrace.tokenizer.vocabulary import load_vocabulary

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
    """The objective's metrics, or None if the loss is the weighted cross-entropy."""


Differentiate = Callable[[MicroBatch, Predictions], ObjectiveOutput]
"""An objective. The logprobs of `Predictions` cost another pass through the LM head, which a loss that is
linear in them does not need."""


class LanguageLearner(Learner[BatchT]):
    """Trains a causal language model on the weighted cross-entropy of its targets, the trained tokens.

    A step is cut into micro-batches, which are prefix trees where that saves enough work. For another loss of
    the targets' logprobs, a subclass overrides `terms`, and gives `_run_passes` its own `Differentiate`.
    """

    scores_with_trees: ClassVar[bool] = False
    """Whether evaluation uses prefix trees, so that the model must be probed for them."""

    def __init__(self, setup: Setup, *, has_dropout: bool = True) -> None:
        self._setup = setup
        self._model, self._processor = load_language_model(setup)
        lora = setup.training.lora
        if not has_dropout:
            disable_dropout(self._model)
            if lora and lora.dropout:
                raise JobError(
                    "train.lora.dropout: this job compares logprobs from different passes, which dropout "
                    "would make differ. Remove it."
                )
        self.module = apply_lora(self._model, lora)
        is_training = setup.purpose == "train"
        if is_training:
            fuse_modules(self._model, is_sharded=setup.is_sharded)
        self._dtype = setup.load_options.dtype
        self._runner = ModelRunner(
            self._model, self._processor, setup, needs_trees=is_training or self.scores_with_trees
        )

    def terms(self, batch: BatchT) -> Iterator[Term]:
        def differentiate(micro_batch: MicroBatch, _: Predictions) -> ObjectiveOutput:
            return ObjectiveOutput(
                micro_batch.weights[micro_batch.target_indices] / batch["denominator"], None
            )

        micro_batches = self._runner.cutter.cut_step(batch, self._setup.passes)
        yield from self._run_passes(micro_batches, differentiate, batch["denominator"])

    def layout(self) -> FsdpLayout:
        """Return how FSDP may shard the model, after probing the model while it is still unsharded."""
        return FsdpLayout(self._runner.forward.model, self._model.get_decoder(), dtype=self._dtype)

    def evaluate(self, scoring: Scoring) -> Metrics:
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
        by_source = {names[n]: loss_metrics(loss_sums[n], weight_sums[n]) for n in sources}
        return LanguageMetrics(**overall, sources=by_source)

    def complete_prompts(self, prompts: Sequence[Prompt]) -> Iterator[tuple[int, Completion]]:
        """Yield the model's greedy reply to each prompt, up to a stop token of the chat template."""
        decode = load_encoder(self._setup.store, self._recipe["vocabulary"]).decode
        for index, ids, is_truncated in self._generator.generate(prompts):
            yield index, Completion(decode(ids), is_truncated)

    def sample_replies(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], temperature: float
    ) -> list[Draw]:
        return self._generator.sample(prompts, seeds, temperature)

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

    @property
    def _recipe(self) -> dict[str, Any]:
        return self._setup.manifest.recipes[self._setup.manifest.kind]

    @cached_property
    def _generator(self) -> Generator:
        added_tokens = load_vocabulary(self._setup.store, self._recipe["vocabulary"]).added
        stop_ids = [added_tokens[token] for token in self._recipe["stops"]]
        return Generator(self._model, self._dtype, stop_ids, self._runner.load_image_inputs)

    def _run_passes(
        self,
        micro_batches: list[MicroBatch],
        differentiate: Differentiate,
        num_targets: int,
        temperature: float = 1.0,
    ) -> Iterator[Term]:
        """Yield the terms of each micro-batch, and then those of the dummy passes that FSDP needs.

        `num_targets` counts those of the whole step, on all ranks.
        """
        runner, dummy_passes = self._runner, self._setup.ranks.lacking(len(micro_batches))
        for micro_batch in micro_batches:
            runner.begin_pass(micro_batch)
            # The caller backpropagates while this generator is suspended, and so inside the block.
            with runner.forward.attention(micro_batch):
                yield from _iter_chunked_loss(
                    micro_batch, runner.predict(micro_batch, temperature), differentiate, num_targets
                )
        for _ in range(dummy_passes):
            with runner.run_dummy_pass() as loss:
                yield Term(loss)

    def _reweight_for_evaluation(self, batch: BatchT) -> BatchT:
        """Return a held-out batch with the loss weights that evaluation gives its tokens."""
        return batch

    def _sample_losses(self, batch: BatchT, row_index: int, row: Row) -> Iterator[tuple[str, float, float]]:
        """Yield the record id, weighted loss sum and weight sum of each of a row's samples with a target."""
        runner, token_losses = self._runner, []
        for micro_batch in runner.cutter.cut_rows(batch, range(row_index, row_index + 1)):
            with runner.forward.attention(micro_batch):
                token_losses.append(-runner.predict(micro_batch).compute_logprobs().cpu())
        if not token_losses:
            return
        lengths = batch["lengths"][row_index]
        row_weights = batch["loss_weights"][row_index, : sum(lengths)]
        sample_weights = [weights[weights != 0] for weights in row_weights.split(lengths)]
        sample_losses = torch.cat(token_losses).split(list(map(len, sample_weights)))
        for (shard, index), losses, weights in zip(row.samples, sample_losses, sample_weights, strict=False):
            if len(weights):
                yield shard.value("record_id", index).hex(), float(losses @ weights), float(weights.sum())


def _iter_chunked_loss(
    micro_batch: MicroBatch, predictions: Predictions, differentiate: Differentiate, num_targets: int
) -> Iterator[Term]:
    """Yield a micro-batch's loss as several terms, so that only one chunk of logits exists at a time.

    The training loop backpropagates each term before it asks for the next, which allows this:

    1. Ask the objective for the gradient of its loss with respect to each target's cross-entropy. The loss
       may couple targets across chunks, as DPO's does. Given these gradients, chunks are independent.
    2. For each chunk, apply the head and yield the cross-entropies, weighted by those gradients. Its backward
       pass adds to the head's gradient, fills `chunk.grad`, and frees the logits.
    3. Yield the hidden states with the chunks' gradients, for the only backward pass through the rest of the
       model.
    """
    output, chunks = predictions.output, predictions.chunks
    token_loss_grads, objective_metrics = differentiate(micro_batch, predictions)
    grads_by_chunk = token_loss_grads.split(len(chunks[0]))
    for losses, grads in zip(predictions.iter_cross_entropies(), grads_by_chunk, strict=True):
        loss = losses @ grads
        yield Term(loss, {"loss": loss.detach()} if objective_metrics is None else {})
    metrics: dict[str, float | Tensor] = {
        "tokens": len(micro_batch.input_ids),
        "computed_tokens": len(micro_batch.computed_ids),
        **(objective_metrics or {}),
    }
    chunk_grads = [chunk.grad for chunk in chunks if chunk.grad is not None]
    router_loss = None
    if chunk_grads and output.router_loss is not None:
        # Each micro-batch counts by its fraction of the step's targets.
        router_loss = output.router_loss * len(token_loss_grads) / num_targets
        metrics["router_loss"] = router_loss.detach()
    yield Term(router_loss, metrics, [(output.values, torch.cat(chunk_grads))] if chunk_grads else [])


def loss_metrics(loss_sum: float, weight_sum: float) -> LossMetrics:
    """Return the mean loss and the perplexity, given the sum of the weighted losses and of their weights."""
    if not weight_sum:
        return {"loss": None, "perplexity": None}
    loss = loss_sum / weight_sum
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}  # exp overflows near 710
