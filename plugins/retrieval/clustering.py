"""The `cluster` stage: puts similar pairs in one bucket, so that in-batch negatives are hard."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.models.resolve import Model, find_model
from headrace.plans.seeds import permutation
from headrace.plugins.retrieval.source_data import Contents
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached

_ROUNDS = 25
_AT_ONCE = 4096


def cluster(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    clusters = contents.settings.clusters
    model = find_model(clusters.model, contents.job.folder) if clusters.model else workspace.base_model
    settings = "cluster", model.identity, clusters.size, contents.job.seed, contents.share
    return run_cached(workspace, listing, settings, lambda: _cluster(contents, model))


def _cluster(contents: Contents, model: Model) -> StageOutput:
    samples, frozen = contents.training, contents.frozen(model)
    if not samples:
        return StageOutput()
    groups = [sample.group for sample in samples]
    queries = frozen.embed([group.query for group in groups], "query")
    passages = frozen.embed([(group.positives or [group.query])[0] for group in groups], "passage")
    pairs = _unit(np.hstack([_unit(vectors.cpu().numpy()) for vectors in (queries, passages)]))
    count = max(round(len(pairs) / contents.settings.clusters.size), 1)
    members = spherical_k_means(pairs, count, contents.job.seed).tolist()
    for sample, member in zip(samples, members, strict=True):
        sample.bucket = member
    return StageOutput(data=contents.save(), notes={"clusters": len(set(members))})


def spherical_k_means(points: NDArray[Any], count: int, seed: int) -> NDArray[np.intp]:
    """The cluster of each unit vector. A cluster that empties starts again at the worst-served point."""
    centres = points[permutation(len(points), seed, "centres")[:count]]
    members = np.full(len(points), -1)
    for _ in range(_ROUNDS):
        nearest, closeness = [], []
        for start in range(0, len(points), _AT_ONCE):
            scores = points[start : start + _AT_ONCE] @ centres.T
            nearest.append(scores.argmax(1))
            closeness.append(scores.max(1))
        previous, members = members, np.concatenate(nearest)
        if np.array_equal(previous, members):
            break
        sums = np.zeros_like(centres)
        np.add.at(sums, members, points)
        empty = np.flatnonzero(np.bincount(members, minlength=count) == 0)
        sums[empty] = points[np.argsort(np.concatenate(closeness), kind="stable")[: len(empty)]]
        centres = _unit(sums)
    return members


def _unit(vectors: NDArray[Any]) -> NDArray[Any]:
    unit: NDArray[Any] = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit
