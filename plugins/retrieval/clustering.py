"""The `cluster` stage: puts similar query-passage pairs in one bucket, so in-batch negatives are hard."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.models.resolve import find_model
from headrace.plans.seeds import permutation
from headrace.plugins.retrieval.ranking import create_embedder
from headrace.plugins.retrieval.source_data import SourceData
from headrace.shards.parts import Listing
from headrace.steps.stage import StageOutput, Workspace, run_cached

if TYPE_CHECKING:
    from headrace.plugins.retrieval.frozen import FrozenEmbedder

_MAX_ITERATIONS = 25
_MAX_POINTS_PER_CHUNK = 4096


def cluster_pairs(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `cluster` stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    clusters = data.settings.clusters
    model = find_model(clusters.model, data.job.folder) if clusters.model else workspace.base_model
    cache_key = "cluster", model.identity, clusters.size, data.job.seed, data.split_key
    return run_cached(
        workspace, listing, cache_key, lambda: _cluster(data, create_embedder(workspace, model))
    )


def _cluster(data: SourceData, embedder: "FrozenEmbedder") -> StageOutput:
    """Set each training sample's `bucket` to the number of its cluster.

    A sample's point is the concatenation of the embeddings of its query and its first positive. A document
    that will be cropped has no positive, and stands for both.
    """
    samples = data.train_samples
    if not samples:
        return StageOutput()
    groups = [sample.group for sample in samples]
    queries = embedder.embed([group.query for group in groups], "query")
    passages = embedder.embed([(group.positives or [group.query])[0] for group in groups], "passage")
    points = _normalize(np.hstack([_normalize(vectors.cpu().numpy()) for vectors in (queries, passages)]))
    num_clusters = max(round(len(points) / data.settings.clusters.size), 1)
    labels = spherical_k_means(points, num_clusters, data.job.seed).tolist()
    for sample, label in zip(samples, labels, strict=True):
        sample.bucket = label
    return StageOutput(data=data.save(), notes={"clusters": len(set(labels))})


def spherical_k_means(points: NDArray[Any], num_clusters: int, seed: int) -> NDArray[np.intp]:
    """Cluster unit vectors `[points, dim]` by cosine similarity, and return their labels `[points]`.

    The centroids start at random points. Each iteration assigns every point to the most similar centroid,
    and moves each centroid to the normalized sum of its points. Empty clusters restart at the points that
    are least similar to their centroids. It stops when no label changes, or after `_MAX_ITERATIONS`.
    """
    centroids = points[permutation(len(points), seed, "centres")[:num_clusters]]
    labels = np.full(len(points), -1)
    for _ in range(_MAX_ITERATIONS):
        nearest = []
        similarities = []
        for start in range(0, len(points), _MAX_POINTS_PER_CHUNK):
            scores = points[start : start + _MAX_POINTS_PER_CHUNK] @ centroids.T
            nearest.append(scores.argmax(1))
            similarities.append(scores.max(1))
        previous_labels = labels
        labels = np.concatenate(nearest)
        if np.array_equal(previous_labels, labels):
            break
        sums = np.zeros_like(centroids)
        np.add.at(sums, labels, points)
        empty = np.flatnonzero(np.bincount(labels, minlength=num_clusters) == 0)
        sums[empty] = points[np.argsort(np.concatenate(similarities), kind="stable")[: len(empty)]]
        centroids = _normalize(sums)
    return labels


def _normalize(vectors: NDArray[Any]) -> NDArray[Any]:
    """Scale each row to an L2 norm of 1."""
    unit: NDArray[Any] = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return unit
