"""The `mine` stage: adds hard negatives to the training queries, by BM25 or a dense model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.models import Model, find_model
from headrace.parts import Listing
from headrace.plugin import Notes
from headrace.plugins.retrieval.contents import Contents
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.settings import Mining
from headrace.shuffling import permutation
from headrace.steps.stage import Outcome, cached
from headrace.workspace import Workspace

Ranking = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]
"""A query's best candidates in order, their scores, and the scores of its positives."""


def mine(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    mining = contents.options.mine
    assert mining is not None
    model = None if mining.model.lower() == "bm25" else find_model(mining.model, contents.job.folder)
    values = mining.model_dump(exclude={"model"})
    settings = "mine", model and model.identity, values, contents.job.seed, contents.share
    return cached(workspace, listing, settings, lambda: _mine(contents, mining, model))


def _mine(contents: Contents, mining: Mining, model: Model | None) -> Outcome:
    samples = [sample for sample in contents.training if not sample.group.crop]
    if not samples:
        return Outcome()
    own = (text for sample in samples for text in (*sample.group.positives, *sample.group.negatives))
    candidates = contents.corpus or {text_key(text): text for text in own}
    candidates = {key: text for key, text in candidates.items() if text}
    keys, texts = list(candidates), list(candidates.values())
    places = {key: place for place, key in enumerate(keys)}
    queries = list(dict.fromkeys(sample.group.query for sample in samples))
    positives = [
        sorted(places[key] for key in contents.positives[query] if key in places) for query in queries
    ]
    if model is None:
        rankings = _by_bm25(queries, texts, positives, mining.ranks[1])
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
    return Outcome(data=contents.save(), notes=dict(notes))


def _by_bm25(
    queries: list[str], texts: list[str], positives: list[list[int]], depth: int
) -> Iterator[Ranking]:
    import bm25s

    index = bm25s.BM25()
    index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)
    for words, known in zip(
        bm25s.tokenize(queries, return_ids=False, show_progress=False), positives, strict=True
    ):
        scores = index.get_scores(words) if words else np.zeros(len(texts))
        floor = np.partition(scores, -depth)[-depth] if depth < len(scores) else 0
        # A passage that shares no word has no rank. Ties go by place, so every machine agrees.
        near = np.flatnonzero((scores >= floor) & (scores > 0))
        ranked = near[np.argsort(-scores[near], kind="stable")][:depth]
        yield ranked, scores[ranked], scores[known]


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
    blocks = (frozen.embed(texts[start : start + BLOCK], "passage") for start in range(0, len(texts), BLOCK))
    scores, ranked = search(vectors, blocks, depth)
    for number, known in enumerate(positives):
        own = (
            frozen.embed([texts[place] for place in known], "passage") @ vectors[number]
            if known
            else scores[0, :0]
        )
        yield ranked[number].numpy(), scores[number].numpy(), own.cpu().numpy()
