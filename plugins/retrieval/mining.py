"""The `mine` stage: adds hard negatives to the training queries, by BM25 or a dense model."""

from collections.abc import Iterator

import numpy as np

from headrace.models.resolve import Model, find_model
from headrace.plans.seeds import permutation
from headrace.plugin import Notes
from headrace.plugins.retrieval.bm25 import Ranking, by_bm25
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.settings import Mining
from headrace.plugins.retrieval.source_data import Contents
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached

_EMBEDDED_AT_ONCE = 1 << 16


def mine(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    mining = contents.options.mine
    assert mining is not None
    model = None if mining.model.lower() == "bm25" else find_model(mining.model, contents.job.folder)
    values = mining.model_dump(exclude={"model"})
    settings = "mine", model and model.identity, values, contents.job.seed, contents.share
    return run_cached(workspace, listing, settings, lambda: _mine(contents, mining, model))


def _mine(contents: Contents, mining: Mining, model: Model | None) -> StageOutput:
    samples = [sample for sample in contents.training if not sample.group.crop]
    if not samples:
        return StageOutput()
    own = (text for sample in samples for text in (*sample.group.positives, *sample.group.negatives))
    candidates = dict(contents.corpus.in_order()) or {text_key(text): text for text in own}
    candidates = {key: text for key, text in candidates.items() if text}
    keys, texts = list(candidates), list(candidates.values())
    places = {key: place for place, key in enumerate(keys)}
    queries = list(dict.fromkeys(sample.group.query for sample in samples))
    positives = [
        sorted(places[key] for key in contents.positives[query] if key in places) for query in queries
    ]
    if model is None:
        rankings = by_bm25(contents.store, contents.pool, queries, texts, positives, mining.ranks[1])
    else:
        rankings = _by_model(contents, model, queries, texts, positives, mining.ranks[1])

    windows = {}
    for query, known, (ranked, scores, positive_scores) in zip(queries, positives, rankings, strict=True):
        allowed = (np.arange(len(ranked)) >= mining.ranks[0]) & ~np.isin(ranked, known)
        if mining.below and len(positive_scores):
            weakest = positive_scores.min()
            allowed &= scores < weakest - (1 - mining.below) * abs(weakest)
        windows[query] = [keys[place] for place in ranked[allowed].tolist()]

    notes = Notes()
    for sample in samples:
        listed = set(map(text_key, sample.group.negatives))
        window = [key for key in windows[sample.group.query] if key not in listed]
        chosen = permutation(len(window), contents.job.seed, "mine", sample.group.query)[: mining.count]
        sample.mined = [window[place] for place in sorted(chosen.tolist())]
        notes["negatives mined"] += len(chosen)
        notes["queries with fewer negatives in the rank window than `count`"] += len(chosen) < mining.count
    return StageOutput(data=contents.save(), notes=dict(notes))


def _by_model(
    contents: Contents,
    model: Model,
    queries: list[str],
    texts: list[str],
    positives: list[list[int]],
    depth: int,
) -> Iterator[Ranking]:
    from headrace.plugins.retrieval.search import BLOCK, search

    frozen = contents.frozen(model)
    vectors = frozen.embed(queries, "query")
    runs = (texts[start : start + _EMBEDDED_AT_ONCE] for start in range(0, len(texts), _EMBEDDED_AT_ONCE))
    blocks = (block for run in runs for block in frozen.embed(run, "passage").split(BLOCK))
    scores, ranked = search(vectors, blocks, depth)
    for number, known in enumerate(positives):
        own = (
            frozen.embed([texts[place] for place in known], "passage") @ vectors[number]
            if known
            else scores[0, :0]
        )
        yield ranked[number].numpy(), scores[number].numpy(), own.cpu().numpy()
