"""The `reranking` kind, which prepares data as retrieval does and adds the first stage's results."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from msgspec import structs

from headrace.errors import JobError
from headrace.plugin import Guess, Notes, Peek
from headrace.plugins.reranking.first_stage import add_candidates, find_candidates
from headrace.plugins.reranking.settings import RerankingOptions, RerankingSettings
from headrace.plugins.retrieval.kind import Retrieval
from headrace.plugins.retrieval.ranking import Ranker
from headrace.plugins.retrieval.recipe import resolve_inputs
from headrace.plugins.retrieval.records import Frame, Group, Sample
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.steps.stage import Stage, Workspace

if TYPE_CHECKING:
    from headrace.manifest import Manifest
    from headrace.plans.batch import Collator
    from headrace.plugin.job_info import JobInfo
    from headrace.plugins.retrieval.benchmark import Benchmark, Hits
    from headrace.store import Store

SMALL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES_PER_STEP = 8

_MAX_QUERY_ROOM = 64


class Reranking(Retrieval):
    """Trains a cross-encoder, which reads a query and a passage together, to reorder a search's results.

    Its shards are retrieval's, with queries and passages tokenized apart, so each passage is stored once.
    The learner joins them into pairs. Batches are `collate.RerankingBatch`.
    """

    Settings = RerankingSettings  # type: ignore[assignment]
    Options = RerankingOptions  # type: ignore[assignment]
    objective = "listwise"
    batch_keys = frozenset({"lists"})
    is_opt_in = True

    @classmethod
    def resolve(cls, job: JobInfo, settings: Any, store: Store) -> dict[str, Any]:
        """Return the recipe. `query_room` is what a document's passages leave of `seq_len`."""
        recipe = resolve_inputs(job, settings, store)
        return recipe | {
            "prompts": {"query": "", "passage": ""},
            "query_room": min(recipe["seq_len"] // 4, _MAX_QUERY_ROOM),
            "bucketed": False,
        }

    @classmethod
    def own_stages(cls, settings: Any) -> list[Stage]:
        return [Stage("first_stage", "tokenize", add_candidates)]

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Offer to train on what retrieval would."""
        guess = Retrieval.recognise(peek)
        if guess is None or "augment" in guess.job:
            return None
        train = {key: value for key, value in guess.job.get("train", {}).items() if key != "whiten"}
        return replace(
            guess,
            job={**guess.job, "train": train} if train else guess.job,
            model=SMALL_RERANKER,
            samples_per_step=QUERIES_PER_STEP,
            lr=None,
            epochs=min(guess.epochs, 2),
        )

    def to_sample(self, group: Group, notes: Notes) -> Sample:
        """Leave out what only an embedder can learn from."""
        if group.crop:
            raise JobError(
                "`crop` gives a reranker no negatives. Read the texts with `use: documents` instead."
            )
        notes["instructions and answers, which a reranker does not use"] += bool(group.prompt or group.answer)
        return Sample(
            structs.replace(group, answer="", negative_answers=[]), Frame(), Frame(), in_batch=False
        )

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.reranking.collate import collate  # pool workers must not import torch

        return partial(collate, sampler=GroupSampler(self.store, self.recipe, manifest.sources))

    @classmethod
    def search(cls, workspace: Workspace, learner: Any, asked: Benchmark, top_k: int, weights: str) -> Hits:
        """Run the first stage now, and rerank what it finds."""
        settings: Any = workspace.job.kinds[workspace.job.kind].settings
        texts = (text.content for text in asked.pool.load(range(len(asked.pool.ids))))
        passages = dict(zip(asked.pool.keys.tolist(), texts, strict=True))
        questions = [query.content for query in asked.queries.values()]
        candidates = find_candidates(
            Ranker(workspace, settings.first_stage), questions, passages, settings.depth
        )
        return cast("Hits", learner.rerank(asked, candidates, weights).hits[0])
