"""The learner of the `contrastive` objective: trains, evaluates and saves a text embedder."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from headrace.errors import JobError, TokenizerMismatchError
from headrace.models.fusion import fuse_modules
from headrace.models.lora import apply_lora
from headrace.models.resolve import find_model
from headrace.models.saving import finish_weights, restore_config, restore_tokenizer_files
from headrace.parallel.fsdp import FsdpLayout
from headrace.plans.seeds import derive_seed
from headrace.plugin.learner import Setup, Term
from headrace.plugins.retrieval.benchmark import Benchmark, Hits
from headrace.plugins.retrieval.collate import RetrievalBatch
from headrace.plugins.retrieval.embedder import Embedder, load_network
from headrace.plugins.retrieval.evaluation import Found, SearchLearner
from headrace.plugins.retrieval.frozen import FrozenEmbedder
from headrace.plugins.retrieval.losses import compute_losses
from headrace.plugins.retrieval.records import Frame
from headrace.plugins.retrieval.rows import check_teacher_scores
from headrace.plugins.retrieval.saving import write_portable_modules
from headrace.plugins.retrieval.search import MAX_DOCUMENTS_PER_BLOCK, search
from headrace.plugins.retrieval.settings import ContrastiveSettings
from headrace.plugins.retrieval.tokenizer import TOKENIZER_PROBE, Role, TokenizedText, Tokenizer
from headrace.plugins.retrieval.whitening import fit_whitening

log = logging.getLogger(__name__)

_DUMMY_TEXT = TokenizedText(np.zeros(1, np.int64), "", "")


class EmbeddingLearner(SearchLearner[RetrievalBatch]):
    """Trains a bi-encoder, in which one model embeds both queries and passages. losses.py has the loss."""

    module: Embedder

    def __init__(self, settings: ContrastiveSettings, setup: Setup) -> None:
        self._settings = settings
        self._setup = setup
        self._recipe = recipe = setup.manifest.recipes[setup.manifest.kind]
        trust_remote_code = recipe["trust_remote_code"]
        network = load_network(setup.model, setup.load_options, trust_remote_code)
        network.max_seq_length = max(recipe["seq_len"], recipe["query_len"])
        self.module = Embedder(network, setup.load_options.dtype, recipe["pooling"], recipe["normalize"])
        self._check_tokenizer()
        if self.module.whitening is not None and setup.purpose == "train":
            log.info(
                "The starting model's whitening stays as it was fitted, to its own passages and pooling."
            )
        elif self.module.whitening is None and settings.whiten and setup.purpose != "infer":
            self.module.whitening = fit_whitening(setup).to(self.module.device)
        self._lora_model = apply_lora(network[0].auto_model, setup.training.lora)
        if setup.purpose == "train":
            fuse_modules(network[0].auto_model, is_sharded=setup.is_sharded)
        self._guide = None
        if settings.guide:
            guide = find_model(settings.guide, setup.folder)
            self._guide = FrozenEmbedder(guide, setup.store, setup.device.type, trust_remote_code)
        if settings.distill:
            check_teacher_scores(setup.store, setup.manifest)
        if settings.matryoshka and settings.matryoshka[-1] >= (width := network.get_embedding_dimension()):
            raise JobError(f"train.matryoshka: list only sizes below {width}, which the whole vector has.")

    def terms(self, batch: RetrievalBatch) -> Iterator[Term]:
        """Yield the step's loss and, with gradient caching, one more term for each micro-batch.

        1. Each rank embeds its texts in micro-batches.
        2. The embeddings are gathered from all ranks, so that in-batch negatives span the whole step.
        3. Every rank computes the whole loss, but only its local embeddings carry a gradient. The sum of the
           ranks' gradients is therefore the step's.

        With `gradient_cache` (GradCache, Gao et al., 2021), step 1 keeps no activations, and the loss's
        backward pass stops at the embeddings. Each micro-batch is then embedded again, with a graph, and
        takes its cached gradient on to the weights. A run that has been out of memory does this by itself.
        """
        model = self.module
        ranks = self._setup.ranks
        device = self._setup.device
        texts = batch["texts"]
        batch = _move_to_device(batch, device)
        if self._guide:
            batch["allowed"] = self._mask_false_negatives(batch, self._guide)
        passes = self._setup.passes
        max_texts = None if passes.is_shrunk else self._setup.execution.micro_rows
        index_batches = list(
            model.split_micro_batches(texts, max_texts, None if max_texts else passes.tokens)
        )
        # Smaller passes save memory only if each one's activations are freed.
        caches_gradients = self._settings.gradient_cache or passes.is_shrunk
        text_order = torch.from_numpy(np.argsort([n for indices in index_batches for n in indices])).to(
            device
        )
        micro_batches = [[texts[n] for n in indices] for indices in index_batches]
        # FSDP needs equally many passes on all ranks. `text_order` omits the dummies, so their gradient is 0.
        micro_batches += [[_DUMMY_TEXT]] * ranks.lacking(len(index_batches))
        seed = torch.initial_seed()

        def encode(number: int) -> torch.Tensor:
            torch.manual_seed(derive_seed(seed, number))  # so that a second pass has the same dropout masks
            micro_batch = micro_batches[number]
            tokens = sum(len(text.ids) for text in (micro_batch if caches_gradients else texts))
            is_divisible = len(micro_batch) > 1 or not caches_gradients
            passes.begin(model.network[0].auto_model, tokens, is_divisible=is_divisible)
            embeddings: torch.Tensor = model(micro_batch)
            return embeddings

        with torch.set_grad_enabled(not caches_gradients):
            outputs = [encode(number) for number in range(len(micro_batches))]
        for output in outputs:
            output.requires_grad_()  # with gradient caching it is a leaf, and its `grad` is the cache
        if outputs:
            local_embeddings = torch.cat(outputs)[text_order.long()]
        else:
            local_embeddings = self._zero_embeddings(model, 0).requires_grad_()
        embeddings = ranks.gather(local_embeddings, batch["offset"], batch["total"])
        by_size = [
            compute_losses(self._shorten(embeddings, size), embeddings.norm(dim=1), batch, self._settings)
            for size in (None, *self._settings.matryoshka)
        ]
        losses = {name: torch.stack([each[name] for each in by_size]).mean() for name in by_size[0]}
        loss = torch.stack(list(losses.values())).sum()
        logged = {"loss": loss}
        if len(losses) > 1:
            logged |= losses
        # Metrics are summed over ranks, and every rank has the whole loss.
        metrics = {name: value.detach() / ranks.size for name, value in logged.items()}
        yield Term(loss, {**metrics, "tokens": sum(len(text.ids) for text in texts)})

        if caches_gradients:
            for number, output in enumerate(outputs):
                assert output.grad is not None
                yield Term(None, gradients=[(encode(number), output.grad)])

    def layout(self) -> FsdpLayout:
        return FsdpLayout(self.module, dtype=self.module.dtype)

    def search(self, benchmark: Benchmark, top_k: int, weights: str | None) -> Found:
        """Search exactly, with the whole vectors and with each `matryoshka` size."""
        cache = self.module.open_cache(self._setup.store, weights) if weights else None
        embed = partial(self.module.embed, cache=cache)
        queries = embed(list(benchmark.queries.values()))
        blocks: Iterable[torch.Tensor] = map(embed, benchmark.pool.iter_blocks(MAX_DOCUMENTS_PER_BLOCK))
        if self._settings.matryoshka:
            blocks = list(blocks)

        def find(size: int | None) -> list[Hits]:
            shorten = partial(self._shorten, size=size) if size else lambda vectors: vectors
            scores, indices = search(shorten(queries), map(shorten, blocks), top_k)
            return list(zip(scores.numpy(), indices.numpy(), strict=True))

        return Found(find(None), {str(size): find(size) for size in self._settings.matryoshka})

    def save(self, folder: Path) -> None:
        """Save a sentence-transformers model with the job's pooling, normalization, length and prompts."""
        network, setup, trusts_code = self.module.network, self._setup, self._recipe["trust_remote_code"]
        options = replace(setup.load_options, purpose="save", device=torch.device("cpu"))
        load = partial(load_network, options=options, trust_remote_code=trusts_code)
        finish_weights(
            network,
            self._lora_model,
            load,
            setup.training,
            setup.model,
            setup.base_model,
            folder,
            adds_layer=self.module.whitening is not None,
        )
        self.module.restore_head()
        network.similarity_fn_name = "cosine" if self.module.normalizes else "dot"
        network.max_seq_length = self._recipe["seq_len"]
        for name, (before, after) in self._recipe["saved_prompts"].items():
            network.prompts[name] = before
            if after:
                log.warning(
                    "A saved model cannot put %r after a %s. Add that yourself when you encode.", after, name
                )
        network.save(str(folder), create_model_card=False)
        if (
            folder / "config.json"
        ).exists():  # else the transformer is in a subfolder, as in the oldest models
            restore_config(setup.base_model, folder, trust_remote_code=trusts_code)
            restore_tokenizer_files(setup.base_model, folder)
        write_portable_modules(folder, self._recipe["seq_len"], needs_lower_case=self._recipe["lower_case"])

    def _shorten(self, embeddings: torch.Tensor, size: int | None) -> torch.Tensor:
        """Return the first `size` numbers of each embedding, normalized if the model's vectors are."""
        return self.module.maybe_normalize(embeddings[:, :size])

    def _mask_false_negatives(self, batch: RetrievalBatch, guide: FrozenEmbedder) -> torch.Tensor:
        """Return `allowed` without the negatives that the guide scores at least as high as the positive.

        This follows GISTEmbed (Solatorio, 2024). It is a collective: every rank must call it.
        """
        texts = batch["texts"]
        offset = batch["offset"]
        local_embeddings = self._zero_embeddings(guide.embedder, len(texts))  # the rows of answers stay 0
        global_indices: dict[Role, torch.Tensor] = {"query": batch["queries"], "passage": batch["passages"]}
        for role, indices in global_indices.items():
            local_indices = [n - offset for n in indices.tolist() if 0 <= n - offset < len(texts)]
            if local_indices:
                contents = [texts[n].content for n in local_indices]
                local_embeddings[local_indices] = guide.embed(contents, role, use_cache=False)
        embeddings = self._setup.ranks.gather(local_embeddings, offset, batch["total"])
        scores = embeddings[batch["queries"]] @ embeddings[batch["passages"]].T
        positives = batch["groups"][:, :1]
        is_below_positive = scores < scores.gather(1, positives)
        return (batch["allowed"] & is_below_positive).scatter(1, positives, True)

    def _zero_embeddings(self, model: Embedder, rows: int) -> torch.Tensor:
        return torch.zeros(rows, model.network.get_embedding_dimension(), device=self._setup.device)

    def _check_tokenizer(self) -> None:
        """Check on one sentence that the shards' tokenizer gives the ids that `SentenceTransformer` does."""
        tokenizer = Tokenizer(self._setup.store, self._recipe)
        max_length = self.module.network.max_seq_length
        encoded, _ = tokenizer.encode([(Frame(), TOKENIZER_PROBE)], max_length, exact=True)
        (expected,) = self.module.tokenize([TOKENIZER_PROBE], "")
        if not np.array_equal(encoded.ids, expected.ids):
            raise TokenizerMismatchError(
                f"{self._setup.model.name} tokenizes otherwise than the data was prepared: it has another "
                "tokenizer than the job's model, or wraps its texts in a chat template."
            )


def _move_to_device(batch: RetrievalBatch, device: torch.device) -> RetrievalBatch:
    """Return a copy of the batch with its tensors on `device`."""
    copy = {key: value.to(device) if torch.is_tensor(value) else value for key, value in batch.items()}
    return cast(RetrievalBatch, copy)
