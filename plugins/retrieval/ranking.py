"""Ranks passages for queries with BM25 or a frozen embedder: to mine, to filter, or as a first stage."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugins.retrieval.bm25 import Ranking, rank_bm25
from headrace.steps.stage import Workspace

if TYPE_CHECKING:
    from headrace.plugins.retrieval.frozen import FrozenEmbedder

_MAX_PASSAGES_PER_CHUNK = 1 << 16


class Ranker:
    """The retriever that a job names: `bm25`, an embedder, `job:NAME`, or None for the job's own model."""

    def __init__(self, workspace: Workspace, name: str | None, *, stems: bool = True) -> None:
        self._workspace = workspace
        self._stems = stems
        self._model: Model | None = None
        if name is None:
            self._model = workspace.base_model
        elif name.lower() != "bm25":
            try:
                self._model = workspace.job.find_model(name)
            except JobError as error:
                key = "first_stage" if name == workspace.job.raw_values.get("first_stage") else "mine.model"
                raise JobError(f"{key}: {str(error).removeprefix('model: ')}") from None

    @property
    def identity(self) -> str | None:
        """What decides its rankings, for cache keys."""
        return self._model.identity if self._model else "bm25" if self._stems else None

    def rank(
        self, queries: list[str], passages: list[str], top_k: int, positives: list[list[int]] | None = None
    ) -> Iterator[Ranking]:
        """Yield each query's `top_k` passages. `positives` are the passages whose scores it also needs."""
        store, pool = self._workspace.store, self._workspace.pool
        positives = positives or [[] for _ in queries]
        if self._model is None or not (queries and passages):
            return rank_bm25(store, pool, queries, passages, positives, top_k, stems=self._stems)
        return _rank_dense(create_embedder(self._workspace, self._model), queries, passages, positives, top_k)


def create_embedder(workspace: Workspace, model: Model) -> "FrozenEmbedder":
    """Return `model` as a frozen embedder that uses the job's device and pool."""
    from headrace.plugins.retrieval.frozen import FrozenEmbedder  # pool workers must not import torch

    job = workspace.job
    trusts_code = job.kinds[job.kind].values["trust_remote_code"]
    return FrozenEmbedder(model, workspace.store, job.execution.device, trusts_code, workspace.pool)


def _rank_dense(
    embedder: "FrozenEmbedder",
    queries: list[str],
    passages: list[str],
    positives: list[list[int]],
    top_k: int,
) -> Iterator[Ranking]:
    """Yield each query's `top_k` passages by the dot product of their embeddings, as `rank_bm25` does."""
    from headrace.plugins.retrieval.search import MAX_DOCUMENTS_PER_BLOCK, search  # it imports torch

    query_embeddings = embedder.embed(queries, "query")
    size = _MAX_PASSAGES_PER_CHUNK
    chunks = (passages[start : start + size] for start in range(0, len(passages), size))
    blocks = (
        block for chunk in chunks for block in embedder.embed(chunk, "passage").split(MAX_DOCUMENTS_PER_BLOCK)
    )
    scores, indices = search(query_embeddings, blocks, top_k)
    for query, positive_indices in enumerate(positives):
        positive_scores = scores.new_empty(0)
        if positive_indices:
            positive_embeddings = embedder.embed([passages[n] for n in positive_indices], "passage")
            positive_scores = positive_embeddings @ query_embeddings[query]
        yield Ranking(indices[query].numpy(), scores[query].numpy(), positive_scores.cpu().numpy())
