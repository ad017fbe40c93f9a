"""The `mine` stage: adds hard negatives to the training queries, found by BM25 or a dense model."""

import numpy as np

from headrace.plans.seeds import permutation
from headrace.plugin import Notes
from headrace.plugins.retrieval.ranking import Ranker
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.settings import FIRST_STAGE, Mining
from headrace.plugins.retrieval.source_data import SourceData
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached


def mine_negatives(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `mine` stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    mining = data.options.mine
    assert mining is not None
    first_stage = data.job.kinds[data.source.kind].values.get("first_stage")
    # An embedder's BM25 mines without stemming, since other negatives would train its finished runs again.
    name = first_stage if first_stage and mining.model == FIRST_STAGE else mining.model
    ranker = Ranker(workspace, name, stems=bool(first_stage))
    values = mining.model_dump(exclude={"model"})
    cache_key = "mine", ranker.identity, values, data.job.seed, data.split_key
    return run_cached(workspace, listing, cache_key, lambda: _mine(data, mining, ranker))


def _mine(data: SourceData, mining: Mining, ranker: Ranker) -> StageOutput:
    """Set `mined` on each training sample.

    1. Rank the candidates for each distinct query. They are a collection's corpus, or else the passages of
       the training samples.
    2. Keep the window `mining.ranks`, without the query's known positives. The top ranks are usually skipped
       because they hold most of the unlabelled positives.
    3. With `mining.below`, keep only the scores under `p - (1 - below) * |p|`, where p is the lowest score of
       a positive. That is `below * p`, in a form that is also a margin when p is negative.
    4. For each sample, draw `mining.count` of these that it does not list already, and keep their rank order.
    """
    samples = [sample for sample in data.train_samples if not sample.group.crop]
    if not samples:
        return StageOutput()
    candidates = dict(data.corpus.scan())
    if not candidates:
        texts = (text for sample in samples for text in (*sample.group.positives, *sample.group.negatives))
        candidates = {text_key(text): text for text in texts}
    candidates = {key: text for key, text in candidates.items() if text}
    keys = list(candidates)
    passages = list(candidates.values())
    index_by_key = {key: index for index, key in enumerate(keys)}
    queries = list(dict.fromkeys(sample.group.query for sample in samples))
    positives = [
        sorted(index_by_key[key] for key in data.known_positives[query] if key in index_by_key)
        for query in queries
    ]
    min_rank, top_k = mining.ranks
    rankings = ranker.rank(queries, passages, top_k, positives)
    windows = {}
    for query, positive_indices, ranking in zip(queries, positives, rankings, strict=True):
        ranks = np.arange(len(ranking.indices))
        is_eligible = (ranks >= min_rank) & ~np.isin(ranking.indices, positive_indices)
        if mining.below and len(ranking.positive_scores):
            weakest = ranking.positive_scores.min()
            is_eligible &= ranking.scores < weakest - (1 - mining.below) * abs(weakest)
        windows[query] = [keys[index] for index in ranking.indices[is_eligible].tolist()]

    notes = Notes()
    for sample in samples:
        existing = set(map(text_key, sample.group.negatives))
        window = [key for key in windows[sample.group.query] if key not in existing]
        indices = permutation(len(window), data.job.seed, "mine", sample.group.query)[: mining.count]
        sample.mined = [window[index] for index in sorted(indices.tolist())]
        notes["negatives mined"] += len(indices)
        notes["queries with fewer negatives in the rank window than `count`"] += len(indices) < mining.count
    return StageOutput(data=data.save(), notes=dict(notes))
