"""Trains and scores a causal language model on packed rows."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.nn.functional import cross_entropy

from headrace import progress
from headrace.causal.attention import CannotPack
from headrace.causal.forward import Forward, Output
from headrace.causal.micro_batch import MicroBatch, make_micro_batch
from headrace.models.lora import apply_lora, merge_lora
from headrace.models.precision import autocast
from headrace.parallel.fsdp import FsdpLayout
from headrace.plans.batch import Batch
from headrace.plans.plan import Row
from headrace.plugin.learner import Learner, Scoring, Setup, Term
from headrace.plugins.images.pictures import open_picture
from headrace.plugins.language.generation import Prompt, continuations
from headrace.plugins.language.model import open_model, save_description
from headrace.scores import Metrics
from headrace.tokenizer.encoder import load_encoder
from headrace.tokenizer.vocabulary import load_vocabulary

log = logging.getLogger(__name__)

Weighing = tuple[torch.Tensor, dict[str, torch.Tensor] | None]

_MICRO_TOKENS = {"cpu": 2048, "cuda": 8192}
_LEAST_SAVING = {"cpu": 0.03, "cuda": 0.15}
_LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


class LanguageLearner(Learner):
    columns: ClassVar[tuple[str, ...]] = ()
    """The per-token keys of a batch that `_weigh` reads."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._model, self._processor = open_model(setup)
        self.module = apply_lora(self._model, setup.training.lora).to(setup.device)
        default_rows = max(_MICRO_TOKENS[setup.device.type] // setup.manifest.capacity, 1)
        self._micro_rows = setup.execution.micro_rows or default_rows
        self._images_share: bool | None = None

    @cached_property
    def _forward(self) -> Forward:
        # What the probe draws must not shift the step's own random numbers.
        with autocast(self._setup.device), torch.random.fork_rng([]):
            return Forward(self._model, self._setup.manifest.capacity)

    def terms(self, batch: Batch) -> Iterator[Term]:
        rows = range(len(batch["lengths"]))
        passes = self._trees(batch) or [
            samples
            for start in rows[:: self._micro_rows]
            for samples in self._samples(batch, rows[start : start + self._micro_rows])
        ]
        fillers = self._setup.ranks.lacking(len(passes))
        for samples in passes:
            with self._forward.attention(samples):
                yield from self._terms(samples, batch)
        for _ in range(fillers):
            ids = torch.arange(2, device=self._setup.device)
            with self._forward.attention(filler := MicroBatch(ids, ids, [2])):
                with autocast(self._setup.device):
                    logits = self._forward(filler).values
                yield Term(logits.sum() * 0)

    def layout(self) -> FsdpLayout:
        self._forward  # noqa: B018  (probes the model while it is whole)
        self._images_share = False  # that check would run passes on this rank alone
        return FsdpLayout(self._model, self._model.get_decoder())

    def evaluate(self, scoring: Scoring) -> Metrics:
        names = [source.name for source in self._setup.manifest.sources]
        sums: Counter[Any] = Counter()
        loader = scoring.held_out
        with progress.bar("evaluate", loader.steps, "step") as bar:
            for batch, rows in zip(map(self._scored, loader), loader.rows(), strict=True):
                for number, row in enumerate(rows):
                    for record, loss, weight in self._record_losses(batch, number, row):
                        sums[f"loss {row.source}"] += loss  # type: ignore[assignment]
                        sums[f"tokens {row.source}"] += weight  # type: ignore[assignment]
                        scoring.units.add("loss", record, loss, weight)
                bar.update()
        scored = {n: (sums[f"loss {n}"], sums[f"tokens {n}"]) for n in loader.plan.sources}
        overall = loss_scores(
            sum(loss for loss, _ in scored.values()), sum(size for _, size in scored.values())
        )
        return {**overall, "sources": {names[n]: loss_scores(*pair) for n, pair in scored.items()}}

    def save(self, folder: Path) -> None:
        save_description(self._model, self._processor, self._setup, folder)
        merge_lora(self.module, folder)
        self._model.save_pretrained(folder)

    def publish(self, folder: Path) -> None:
        """Under LoRA that is the adapter alone, since a merge cannot be undone exactly."""
        save_description(self._model, self._processor, self._setup, folder)
        adapted: Any = self.module
        adapted.save_pretrained(
            folder, **{"save_embedding_layers": False} if self._setup.training.lora else {}
        )

    def _record_losses(self, batch: Batch, number: int, row: Row) -> Iterator[tuple[str, float, float]]:
        """For each sample of a row that has any target: its record's id, its summed loss, and its weight."""
        losses = []
        for samples in self._samples(batch, range(number, number + 1)):
            with self._forward.attention(samples):
                losses.append(-self._log_chances(samples, self._outputs(samples)[1]).cpu())
        lengths = batch["lengths"][number]
        weights = (
            [each[each != 0] for each in batch["loss_weights"][number, : sum(lengths)].split(lengths)]
            if losses
            else []
        )
        own = torch.cat(losses).split(list(map(len, weights))) if losses else ()
        for (shard, index), each, weight in zip(row.samples, own, weights, strict=False):
            if len(weight):
                yield shard.value("record_id", index).hex(), float(each @ weight), float(weight.sum())

    def _scored(self, batch: Batch) -> Batch:
        """A held-out batch, with the weights that evaluation gives its tokens."""
        return batch

    def _weigh(self, samples: MicroBatch, batch: Batch, log_chances: Callable[[], torch.Tensor]) -> Weighing:
        """The loss's slope against each target's cross-entropy, and the metrics if that is not the loss."""
        return samples.weights[samples.targets] / batch["denominator"], None

    def _samples(self, batch: Batch, rows: range) -> Iterator[MicroBatch]:
        samples = make_micro_batch(batch, rows, self._setup.device, self.columns)
        return (each for each in (self._forward.split(samples) if samples else []) if len(each.targets))

    def _trees(self, batch: Batch) -> list[MicroBatch]:
        """This rank's samples of a step, with their prefixes shared. Nothing where that does not pay."""
        samples = make_micro_batch(batch, range(len(batch["lengths"])), self._setup.device, self.columns)
        if not (samples and self._forward.shares(samples)):
            return []
        image_id = self._processor.token_id if self._processor else None
        trees = samples.merged(self._micro_rows * self._setup.manifest.capacity, image_id)
        saved = 1 - sum(len(each.computed_ids) for each in trees) / len(samples.input_ids)
        if saved < _LEAST_SAVING[self._setup.device.type]:
            return []
        trees = [each for each in trees if len(each.targets)]
        with_images = [each for each in trees if any(each.images)]
        if with_images and self._images_share is None:
            self._images_share = self._agrees_apart(max(with_images, key=lambda each: len(each.lengths)))
        return trees if self._images_share or not with_images else []

    @torch.no_grad()
    def _agrees_apart(self, tree: MicroBatch) -> bool:
        """Models place and mask an image's tokens in their own ways, so the first such tree is checked."""

        def values(samples: MicroBatch) -> torch.Tensor:
            with self._forward.attention(samples):
                return self._outputs(samples)[0].values

        expected = torch.cat([values(each) for each in tree.apart() if len(each.targets)])
        with suppress(CannotPack, RuntimeError, TypeError, ValueError, IndexError):
            if self._forward.agree(values(tree), expected):
                return True
        log.info("This model cannot share the prefixes of samples with images.")
        return False

    def _image_inputs(self, names: Sequence[str], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        assert self._processor is not None
        return self._processor.inputs(
            [open_picture(bytes(self._setup.store.get(name))) for name in names], input_ids
        )

    def _generate(self, prompts: Sequence[Prompt], most: int) -> Iterator[str]:
        recipe = self._setup.manifest.recipes[self._setup.manifest.kind]
        added = load_vocabulary(self._setup.store, recipe["vocabulary"]).added
        stops = [added[token] for token in recipe["stops"]]
        decode = load_encoder(self._setup.store, recipe["vocabulary"]).decode
        return map(decode, continuations(self._model, prompts, most, stops, self._image_inputs))

    def _outputs(self, samples: MicroBatch) -> tuple[Output, list[torch.Tensor]]:
        """The forward pass, and its values in chunks that are cut off from it."""
        device = self._setup.device
        if self._processor and (paths := samples.computed_images(self._processor.token_id)):
            inputs = self._image_inputs([path.name for path in paths], samples.computed_ids)
            samples = replace(samples, inputs=inputs)
        with autocast(device):
            output = self._forward(samples, states=self._forward.plain_head)
        size = max(_LOGITS_AT_ONCE[device.type] // self._model.get_input_embeddings().weight.shape[0], 1)
        return output, [
            each.detach().requires_grad_(each.requires_grad) for each in output.values.split(size)
        ]

    def _losses(self, samples: MicroBatch, chunks: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        labels = samples.input_ids[samples.targets].split(len(chunks[0]))
        for chunk, chunk_labels in zip(chunks, labels, strict=True):
            with autocast(self._setup.device):
                logits = self._forward.head(chunk) if self._forward.plain_head else chunk
            losses = cross_entropy(logits.float(), chunk_labels, reduction="none")
            del logits
            yield losses

    @torch.no_grad()
    def _log_chances(self, samples: MicroBatch, chunks: list[torch.Tensor]) -> torch.Tensor:
        return -torch.cat(list(self._losses(samples, chunks)))

    def _terms(self, samples: MicroBatch, batch: Batch) -> Iterator[Term]:
        """Logits are by far the largest tensor, so each chunk of them is a term, freed before the next.

        The chunks' gradients gather at the head's input, and a last term carries them through the model.
        """
        output, chunks = self._outputs(samples)
        slopes, own = self._weigh(samples, batch, partial(self._log_chances, samples, chunks))
        for losses, weights in zip(self._losses(samples, chunks), slopes.split(len(chunks[0])), strict=True):
            loss = losses @ weights
            yield Term(loss, {} if own else {"loss": loss.detach()})

        carried = None
        counts = {"tokens": len(samples.input_ids), "computed_tokens": len(samples.computed_ids)}
        metrics: dict[str, float | torch.Tensor] = {**counts, **(own or {})}
        if gradients := [chunk.grad for chunk in chunks if chunk.grad is not None]:
            carried = (output.values * torch.cat(gradients)).sum()
            if output.router_loss is not None:
                share = output.router_loss * len(slopes) / batch["denominator"]
                carried, metrics["router_loss"] = carried + share, share.detach()
        yield Term(carried, metrics)


def loss_scores(loss: float, tokens: float) -> Metrics:
    if not tokens:
        return {"loss": None, "perplexity": None}
    return {"loss": loss / tokens, "perplexity": math.exp(min(loss / tokens, 700))}
