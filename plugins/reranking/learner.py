"""The learner of the `listwise` objective: trains, evaluates and saves a cross-encoder."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from headrace.errors import JobError, TokenizerMismatchError
from headrace.models import Model
from headrace.models.fusion import fuse_modules
from headrace.models.lora import apply_lora
from headrace.models.saving import finish_weights, restore_config, restore_tokenizer_files, write_json
from headrace.parallel.fsdp import FsdpLayout
from headrace.plugin.learner import Setup, Term
from headrace.plugins.reranking.collate import RerankingBatch
from headrace.plugins.reranking.first_stage import Candidates, read_candidates
from headrace.plugins.reranking.model import Reranker, has_head, load_cross_encoder
from headrace.plugins.reranking.pairs import Pair, PairEncoder
from headrace.plugins.reranking.settings import ListwiseSettings
from headrace.plugins.retrieval.benchmark import Benchmark, Hits
from headrace.plugins.retrieval.evaluation import Found, SearchLearner
from headrace.plugins.retrieval.losses import distill_group
from headrace.plugins.retrieval.records import Frame, text_key
from headrace.plugins.retrieval.rows import check_teacher_scores, read_rows
from headrace.plugins.retrieval.tokenizer import TOKENIZER_PROBE, Tokenizer
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.store.hashing import fingerprint

_CPU_PASS_TOKENS = 1024
_QUERIES_PER_CHUNK = 256
_DUMMY_PAIR = Pair(np.ones(1, np.int64), np.zeros(1, np.int64))


class ListwiseLearner(SearchLearner[RerankingBatch]):
    """Trains a model to give a query's positive a higher score than its negatives."""

    module: Reranker

    def __init__(self, settings: ListwiseSettings, setup: Setup) -> None:
        self._settings = settings
        self._setup = setup
        self._recipe = recipe = setup.manifest.recipes[setup.manifest.kind]
        if setup.training.lora and not has_head(setup.model):
            raise JobError(
                f"train.lora: {setup.model.name} is no reranker yet, and LoRA would freeze its new head."
            )
        self.module = Reranker(setup.model, setup.load_options, recipe["trust_remote_code"])
        self._pairs = PairEncoder(self.module.tokenizer, recipe["seq_len"])
        self._check_tokenizer()
        self._lora_model = apply_lora(self.module.network, setup.training.lora)
        if setup.purpose == "train":
            fuse_modules(self.module.network, is_sharded=setup.is_sharded)
        if settings.distill:
            check_teacher_scores(setup.store, setup.manifest)
        rows = read_rows(setup.store, setup.manifest.groups("train"))
        if setup.purpose == "train" and not any(row.negatives for row in rows):
            raise JobError(
                "No training query has a negative, so a reranker can learn nothing. See the key `mine`."
            )

    def terms(self, batch: RerankingBatch) -> Iterator[Term]:
        """Yield a term for each few queries. A query's loss needs only its own passages."""
        setup, lists = self._setup, batch["lists"]
        pairs = [[self._pairs.encode(each.query, passage) for passage in each.passages] for each in lists]
        chunks = list(_cut_chunks(pairs, 0 if setup.is_sharded else setup.passes.tokens))
        num_dummies = setup.ranks.lacking(len(chunks)) if setup.is_sharded else 0
        # With dropout the CPU builds the attention matrices, which are slow unless they fit its cache.
        pass_tokens = (
            min(setup.passes.tokens, _CPU_PASS_TOKENS) if setup.device.type == "cpu" else setup.passes.tokens
        )
        for chunk in chunks:
            flat = [pair for group in pairs[chunk] for pair in group]
            tokens = sum(len(pair.ids) for pair in flat)
            setup.passes.begin(self.module.network, tokens, is_divisible=len(pairs[chunk]) > 1)
            if setup.is_sharded:  # every rank's terms must have one pass each
                scores = self.module(flat)
            else:
                scores = self.module.score(flat, setup.execution.micro_rows, pass_tokens)
            losses = self._compute_losses(scores, [each.teacher for each in lists[chunk]])
            losses = {name: total / batch["denominator"] for name, total in losses.items()}
            loss = torch.stack(list(losses.values())).sum()
            logged = {"loss": loss, **(losses if self._settings.distill else {})}
            yield Term(loss, {**{name: value.detach() for name, value in logged.items()}, "tokens": tokens})
        for _ in range(num_dummies):
            yield Term(self.module([_DUMMY_PAIR]).sum() * 0)

    def layout(self) -> FsdpLayout:
        return FsdpLayout(self.module, dtype=self.module.dtype)

    def search(self, benchmark: Benchmark, top_k: int, weights: str | None) -> Found:
        """Rerank what the first stage found when the data was prepared.

        It has not searched for a training query, which `headrace suspects` scores. That gets its own group.
        """
        candidates = read_candidates(self._setup.store, benchmark.source)
        for name, query in benchmark.queries.items():
            group = dict.fromkeys([*benchmark.positive_keys[name], *benchmark.negative_keys[name]], 0.0)
            candidates.setdefault(text_key(query.content), group)
        return self.rerank(benchmark, candidates, weights)

    def rerank(self, benchmark: Benchmark, candidates: Candidates, weights: str | None) -> Found:
        """Score each query's candidates. The first stage's own order is the baseline."""
        pool, queries = benchmark.pool, list(benchmark.queries.values())
        by_key = pool.index_keys(key for found in candidates.values() for key in found)
        first_stage: list[Hits] = []
        for query in queries:
            found = [
                (score, n) for key, score in candidates[text_key(query.content)].items() for n in by_key[key]
            ]
            first_stage.append(
                (np.array([score for score, _ in found]), np.array([n for _, n in found], np.intp))
            )
        cache = (
            VectorCache(self._setup.store, "reranker", weights, str(self.module.dtype)) if weights else None
        )
        hits: list[Hits] = []
        for start in range(0, len(queries), _QUERIES_PER_CHUNK):
            chunk = [indices for _, indices in first_stage[start : start + _QUERIES_PER_CHUNK]]
            pairs = [
                self._pairs.encode(query, passage)
                for query, indices in zip(queries[start:], chunk, strict=False)
                for passage in pool.load(indices.tolist())
            ]
            scores = np.split(self._score(pairs, cache), np.cumsum(list(map(len, chunk)))[:-1])
            hits += zip(scores, chunk, strict=True)
        return Found(hits, baselines={"first_stage": first_stage})

    def save(self, folder: Path) -> None:
        """Save a `transformers` model, which `CrossEncoder` loads with the job's `seq_len` as its limit."""
        network, setup, trusts_code = self.module.network, self._setup, self._recipe["trust_remote_code"]
        options = replace(setup.load_options, purpose="save", device=torch.device("cpu"))
        load = partial(load_cross_encoder, options=options, trust_remote_code=trusts_code)
        finish_weights(network, self._lora_model, load, setup.training, setup.model, setup.base_model, folder)
        network.save_pretrained(folder)
        self.module.tokenizer.save_pretrained(folder)
        restore_config(setup.base_model, folder, trust_remote_code=trusts_code)
        restore_tokenizer_files(setup.base_model, folder)
        config = Model("", folder, None).read_json("tokenizer_config.json")
        write_json(folder / "tokenizer_config.json", config | {"model_max_length": self._recipe["seq_len"]})

    def _compute_losses(self, scores: torch.Tensor, teacher: list[list[float]]) -> dict[str, torch.Tensor]:
        """Return the sums over some queries of -log softmax(scores)[positive], and of any distillation."""
        logits = pad_sequence(list(scores.split(list(map(len, teacher)))), True, -math.inf)
        losses = {"listwise": -logits.log_softmax(1)[:, 0].sum()}
        if self._settings.distill:
            targets = pad_sequence(list(map(scores.new_tensor, teacher)), True, math.nan)
            targets = targets.masked_fill(targets.isnan(), -math.inf)
            rows = targets[:, 0].isfinite()
            members = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
            losses["kl_div"] = distill_group(logits[rows], members[rows], targets[rows]).sum()
        return losses

    @torch.no_grad()
    def _score(self, pairs: list[Pair], cache: VectorCache | None) -> NDArray[Any]:
        def compute(chunks: list[list[int]]) -> Iterator[NDArray[Any]]:
            return (self.module.score([pairs[n] for n in chunk]).cpu().numpy()[:, None] for chunk in chunks)

        if not pairs:
            return np.empty(0)
        if cache is None:
            return self.module.score(pairs).cpu().numpy()
        keys = [int.from_bytes(fingerprint(pair.ids.tobytes() + pair.types.tobytes())[:8]) for pair in pairs]
        return cache.get(keys, compute, "rerank")[:, 0]

    def _check_tokenizer(self) -> None:
        """Check on one sentence that the shards' tokenizer gives the ids that the model's does."""
        encoded, _ = Tokenizer(self._setup.store, self._recipe).encode(
            [(Frame(), TOKENIZER_PROBE)], 1 << 10, exact=True
        )
        if encoded.ids.tolist() != self.module.tokenizer.backend_tokenizer.encode(TOKENIZER_PROBE).ids:
            raise TokenizerMismatchError(
                f"{self._setup.model.name} has another tokenizer than the job's model."
            )


def _cut_chunks(groups: Sequence[Sequence[Pair]], max_tokens: int) -> Iterator[slice]:
    """Yield runs of whole groups that have at most `max_tokens`, or else one group."""
    start = total = 0
    for number, group in enumerate(groups):
        tokens = sum(len(pair.ids) for pair in group)
        if number > start and total + tokens > max_tokens:
            yield slice(start, number)
            start, total = number, 0
        total += tokens
    if groups:
        yield slice(start, len(groups))
