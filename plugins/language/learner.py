"""Trains and scores a causal language model on packed rows."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from headrace import progress
from headrace.causal.forward import Forward
from headrace.causal.samples import Samples, samples_of
from headrace.errors import JobError
from headrace.plugin import Batch
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import load_vocabulary
from headrace.training.learner import Learner, Metrics, Scoring, Setup, Term
from headrace.training.weights import autocast, build_model, merge_lora, with_lora

log = logging.getLogger(__name__)

_MICRO_TOKENS = {"cpu": 2048, "cuda": 8192}
_LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


class LanguageLearner(Learner):
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        recipe = setup.manifest.recipes[setup.manifest.kind]
        self._vocabulary = load_vocabulary(setup.store, recipe["vocabulary"])
        self._check_tokenizer()
        self._model = build_model(AutoModelForCausalLM, setup)
        self._make_room_for_added_tokens()
        self._repair_generation_config()
        self.module = with_lora(self._model, setup).to(setup.device)
        default_rows = max(_MICRO_TOKENS[setup.device.type] // setup.manifest.capacity, 1)
        self._micro_rows = setup.execution.micro_rows or default_rows

    @cached_property
    def _forward(self) -> Forward:
        # What the probe draws must not shift the step's own random numbers.
        with autocast(self._setup.device), torch.random.fork_rng([]):
            return Forward(self._model, self._setup.manifest.capacity)

    def terms(self, batch: Batch) -> Iterator[Term]:
        rows = range(len(batch["lengths"]))
        with self._forward.attention():
            for start in rows[:: self._micro_rows]:
                for samples in self._samples(batch, rows[start : start + self._micro_rows]):
                    yield from self._terms(samples, batch["denominator"])

    def evaluate(self, scoring: Scoring) -> Metrics:
        names = [source.name for source in self._setup.manifest.sources]
        sums: Counter[Any] = Counter()
        loader = scoring.held_out
        with progress.bar("evaluate", loader.steps, "step") as bar:
            for batch in loader:
                for row, source in enumerate(batch["source"]):
                    for samples in self._samples(batch, range(row, row + 1)):
                        with self._forward.attention():
                            losses = [term.metrics.get("loss", 0) for term in self._terms(samples, 1)]
                        sums[f"loss {source}"] += float(sum(losses))  # type: ignore[assignment]
                        sums[f"tokens {source}"] += float(samples.weights.sum())  # type: ignore[assignment]
                bar.update()
        totals = self._setup.ranks.sum_values(sums)
        scored = {n: (totals[f"loss {n}"], totals[f"tokens {n}"]) for n in loader.plan.sources}
        overall = _scores(sum(loss for loss, _ in scored.values()), sum(size for _, size in scored.values()))
        return {**overall, "sources": {names[n]: _scores(*pair) for n, pair in scored.items()}}

    def save(self, folder: Path) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(self._setup.model.folder)
        generation = self._model.generation_config
        for recipe in self._setup.manifest.recipes.values():
            if templates := recipe.get("templates"):
                if not templates.items() <= self._vocabulary.templates.items() or not tokenizer.chat_template:
                    tokenizer.chat_template = templates["default"]
                # Generation must stop on the tokens that the replies were trained to end with.
                known = generation.eos_token_id
                known = known if isinstance(known, list) else [] if known is None else [known]
                stops = [self._vocabulary.added[token] for token in recipe["stops"]]
                generation.eos_token_id = list(dict.fromkeys(known + stops))
        merge_lora(self.module, folder)
        self._model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    def _samples(self, batch: Batch, rows: range) -> list[Samples]:
        samples = samples_of(batch, rows, self._setup.device)
        return [each for each in self._forward.split(samples) if len(each.targets)] if samples else []

    def _terms(self, samples: Samples, denominator: int) -> Iterator[Term]:
        """Logits are by far the largest tensor, so each chunk of them is a term, freed before the next.

        The chunks' gradients gather at the head's input, and a last term carries them through the model.
        """
        forward, device = self._forward, self._setup.device
        with autocast(device):
            output = forward(samples, states=forward.plain_head)
        labels, weights = samples.input_ids[samples.targets], samples.weights[samples.targets] / denominator
        size = max(_LOGITS_AT_ONCE[device.type] // self._model.get_input_embeddings().weight.shape[0], 1)
        chunks = [chunk.detach().requires_grad_(chunk.requires_grad) for chunk in output.values.split(size)]
        for chunk, chunk_labels, chunk_weights in zip(
            chunks, labels.split(size), weights.split(size), strict=True
        ):
            with autocast(device):
                logits = forward.head(chunk) if forward.plain_head else chunk
            loss = cross_entropy(logits.float(), chunk_labels, reduction="none") @ chunk_weights
            del logits
            yield Term(loss, {"loss": loss.detach()})

        carried = None
        metrics: dict[str, float | torch.Tensor] = {"tokens": len(samples.input_ids)}
        if gradients := [chunk.grad for chunk in chunks if chunk.grad is not None]:
            carried = (output.values * torch.cat(gradients)).sum()
            if output.router_loss is not None:
                share = output.router_loss * len(labels) / denominator
                carried, metrics["router_loss"] = carried + share, share.detach()
        yield Term(carried, metrics)

    def _check_tokenizer(self) -> None:
        """`evaluate --model` can name a model for which the shards' ids mean something else."""
        setup = self._setup
        own = load_vocabulary(setup.store, resolve_tokenizer(setup.model, setup.store, fast=False).vocabulary)
        if (own.widths, own.added) != (self._vocabulary.widths, self._vocabulary.added):
            raise JobError(
                f"{setup.model.name} has another tokenizer than the data was prepared with. "
                "To score it, make it the job's model with `--set model=...`."
            )

    def _repair_generation_config(self) -> None:
        """`transformers` loads settings that it refuses to save, which would fail a run at its very end."""
        given = self._model.generation_config
        tokens = {name: getattr(given, name) for name in ("bos_token_id", "eos_token_id")}
        sampling = copy.copy(given)
        sampling.do_sample = True
        for config, change in (
            (given, ""),
            (sampling, "`do_sample` is set"),
            (GenerationConfig(**tokens), "it is reset"),
        ):
            with suppress(ValueError):
                config.validate(strict=True)
                self._model.generation_config = config
                if change:
                    log.warning(
                        "The model's generation config is not valid, so in the trained model %s.", change
                    )
                return

    def _make_room_for_added_tokens(self) -> None:
        needed = max(self._vocabulary.added.values(), default=0) + 1
        have = self._model.get_input_embeddings().weight.shape[0]
        if needed <= have:
            return
        if self._setup.training.lora:
            raise JobError(
                f"model: its tokenizer has {needed:,} tokens and its embeddings {have:,}. "
                "LoRA would leave the new ones untrained, so train without it."
            )
        log.warning("The tokenizer has %d tokens, so the model's %d embeddings are extended.", needed, have)
        self._model.resize_token_embeddings(needed)


def _scores(loss: float, tokens: float) -> Metrics:
    if not tokens:
        return {"loss": None, "perplexity": None}
    return {"loss": loss / tokens, "perplexity": math.exp(min(loss / tokens, 700))}
