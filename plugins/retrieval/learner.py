"""Trains and scores an embedder."""

import logging
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers.sentence_transformer.modules import Normalize

from headrace.errors import JobError, TokenizerMismatchError
from headrace.models.loading import enable_activation_checkpointing
from headrace.models.lora import apply_lora, merge_lora
from headrace.models.resolve import find_model
from headrace.plans.batch import Batch
from headrace.plans.seeds import derive_seed
from headrace.plugin.learner import Learner, Scoring, Setup, Term, load_options
from headrace.plugins.retrieval import evaluation as scores
from headrace.plugins.retrieval.embedder import Embedder, load_network
from headrace.plugins.retrieval.frozen import Frozen
from headrace.plugins.retrieval.losses import losses
from headrace.plugins.retrieval.records import Frame
from headrace.plugins.retrieval.rows import read_rows
from headrace.plugins.retrieval.settings import ContrastiveSettings
from headrace.plugins.retrieval.tokenizer import Text, Tokenizer
from headrace.scores import Metrics

log = logging.getLogger(__name__)

_PROBE = "What does the Miller's wheel turn, in 1850?"
_FILLER = Text(np.zeros(1, np.int64), "", "")


class EmbeddingLearner(Learner):
    module: Embedder

    def __init__(self, settings: ContrastiveSettings, setup: Setup) -> None:
        self._settings, self._setup = settings, setup
        self._recipe = recipe = setup.manifest.recipes[setup.manifest.kind]
        trust = recipe["trust_remote_code"]
        network = load_network(
            setup.model, setup.device, trust_remote_code=trust, random=setup.training.init == "random"
        )
        network.max_seq_length = max(recipe["seq_len"], recipe["query_len"])
        self.module = Embedder(network, recipe["pooling"], recipe["normalize"])
        self._check_tokenizer()
        enable_activation_checkpointing(network[0].auto_model, load_options(setup))
        self._adapted = apply_lora(network[0].auto_model, setup.training.lora)
        self._guide = None
        if settings.guide:
            self._guide = Frozen(
                find_model(settings.guide, setup.folder), setup.store, setup.device.type, trust
            )
        if settings.distill:
            self._check_teacher()

    def terms(self, batch: Batch) -> Iterator[Term]:
        """With gradient caching, the loss reaches only the vectors, and each sub-batch is then replayed."""
        texts: list[Text] = batch["texts"]
        model, ranks, device = self.module, self._setup.ranks, self._setup.device
        batch = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
        batch["allowed"] = self._guided(batch) if self._guide else batch["allowed"]
        runs = list(model.sub_batches(texts, self._setup.execution.micro_rows))
        order = torch.from_numpy(np.argsort([place for run in runs for place in run])).to(device)
        passes = [[texts[place] for place in run] for run in runs]
        passes += [[_FILLER]] * ranks.lacking(len(runs))  # `order` leaves them out, so their gradient is 0
        seed = torch.initial_seed()

        def encode(number: int) -> torch.Tensor:
            torch.manual_seed(derive_seed(seed, number))  # a replay drops out the same units
            vectors: torch.Tensor = model(passes[number])
            return vectors

        caching = self._settings.gradient_cache
        with torch.set_grad_enabled(not caching):
            pieces = [encode(number) for number in range(len(passes))]
        pieces = [piece.requires_grad_() for piece in pieces]
        local = torch.cat(pieces)[order.long()] if pieces else self._nothing(model).requires_grad_()
        vectors = ranks.gather(local, batch["offset"], batch["total"])
        terms = losses(model.finish(vectors), vectors.norm(dim=1), batch, self._settings)
        loss = torch.stack(list(terms.values())).sum()
        # Every rank has the whole loss, and the gradient of its own texts.
        shown = {"loss": loss, **(terms if len(terms) > 1 else {})}
        metrics = {name: value.detach() / ranks.size for name, value in shown.items()}
        yield Term(loss, {**metrics, "tokens": sum(len(text.ids) for text in texts)})

        for number, piece in enumerate(pieces if caching else []):
            assert piece.grad is not None
            yield Term((encode(number) * piece.grad).sum())

    def evaluate(self, scoring: Scoring) -> Metrics:
        cache = self.module.cache(self._setup.store, scoring.weights) if scoring.weights else None
        return scores.evaluate(
            self._setup.store, self._setup.manifest, partial(self.module.embed, cache=cache), scoring
        )

    def save(self, folder: Path) -> None:
        network = self.module.network
        merge_lora(self._adapted, folder)
        if self.module.normalizes:
            network.append(Normalize())
        network.similarity_fn_name = "cosine" if self.module.normalizes else "dot"
        network.max_seq_length = self._recipe["seq_len"]
        for name, frame in self._recipe["saved_prompts"].items():
            network.prompts[name] = frame[0]
            if frame[1]:
                log.warning(
                    "A saved model cannot put %r after a %s. Add that yourself when you encode.",
                    frame[1],
                    name,
                )
        network.save(str(folder), create_model_card=False)

    def _guided(self, batch: Batch) -> torch.Tensor:
        """Masks the negatives that the guide rates at least as high as the positive."""
        assert self._guide is not None
        texts, offset = batch["texts"], batch["offset"]
        local = self._nothing(self._guide.embedder, len(texts))
        for role, name in (("query", "queries"), ("passage", "passages")):
            places = [place - offset for place in batch[name].tolist() if 0 <= place - offset < len(texts)]
            if places:
                local[places] = self._guide.embed(
                    [texts[place].content for place in places], role, keep=False
                )
        vectors = self._setup.ranks.gather(local, offset, batch["total"])
        ratings, targets = vectors[batch["queries"]] @ vectors[batch["passages"]].T, batch["groups"][:, :1]
        allowed: torch.Tensor = (batch["allowed"] & (ratings < ratings.gather(1, targets))).scatter(
            1, targets, True
        )
        return allowed

    def _nothing(self, model: Embedder, rows: int = 0) -> torch.Tensor:
        return torch.zeros(rows, model.network.get_embedding_dimension(), device=self._setup.device)

    def _check_tokenizer(self) -> None:
        """The shards' ids must be those that `SentenceTransformer` would give this model."""
        limit = self.module.network.max_seq_length
        ours = (
            Tokenizer(self._setup.store, self._recipe).framed([(Frame(), _PROBE)], limit, exact=True)[0].ids
        )
        if not np.array_equal(ours, self.module.tokenize([_PROBE], "")[0].ids):
            raise TokenizerMismatchError(
                f"{self._setup.model.name} tokenizes otherwise than the data was prepared: it has another "
                "tokenizer than the job's model, or wraps its texts in a chat template."
            )

    def _check_teacher(self) -> None:
        rows = read_rows(self._setup.store, self._setup.manifest.groups("train"))
        if not any(row.scores and not math.isnan(row.scores[0]) for row in rows):
            raise JobError("train.distill: no group has scores. Name a `teacher` to add them.")
