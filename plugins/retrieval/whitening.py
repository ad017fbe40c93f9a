"""Fits the linear map of `train.whiten` to a run's passages. docs/reference/training.md says why."""

import logging
import math
from collections.abc import Iterator
from itertools import islice

import torch

from headrace.errors import JobError
from headrace.manifest import manifest_path, read_manifest
from headrace.models.loading import LoadOptions
from headrace.plugin.learner import Setup
from headrace.plugins.retrieval.frozen import load_frozen
from headrace.plugins.retrieval.rows import read_rows
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.tokenizer import TokenizedText

log = logging.getLogger(__name__)

_MAX_PASSAGES = 4096
_POWER = -0.25
"""Half of full whitening, which is -0.5 and would make the faintest directions count as much as any."""
_SHRINKAGE = 0.1
"""The share of the mean eigenvalue that is added to each, so that few passages cannot blow up a direction."""


def fit_whitening(setup: Setup) -> torch.Tensor:
    """Return the whitening matrix `[dim, dim]` for the model that the run starts from.

    The model is loaded apart from the learner's, which may still be on its way to being sharded. Its vectors
    are cached, so a run that resumes, or that is saved from a checkpoint, gets the same matrix again.
    """
    if setup.training.init == "random":
        raise JobError("train.whiten is fitted to a trained model's vectors, so it rules out `init: random`.")
    recipe = setup.manifest.recipes[setup.manifest.kind]
    texts = list(_sample_passages(setup))
    log.info("Fitting the whitening to %d passages.", len(texts))
    options = LoadOptions(setup.device, setup.load_options.dtype)
    embedder = load_frozen(
        setup.model, options, recipe["trust_remote_code"], recipe["pooling"], normalize=True
    )
    cache = embedder.open_cache(setup.store, setup.model.identity)
    return compute_whitening(embedder.embed(texts, cache).cpu())


def compute_whitening(vectors: torch.Tensor) -> torch.Tensor:
    """Return the symmetric matrix that partly whitens `vectors`, and keeps their mean squared length.

    The vectors are not centred, so what they all have in common is damped most. Unlike a rotation to the
    principal components, this form (ZCA) leaves each number near its place, as `matryoshka` needs.
    """
    vectors = vectors.double()
    eigenvalues, directions = torch.linalg.eigh(vectors.T @ vectors / len(vectors))
    scales = (eigenvalues + _SHRINKAGE * eigenvalues.mean()) ** _POWER
    scales *= (eigenvalues.sum() / (eigenvalues @ scales.square())).sqrt()
    matrix: torch.Tensor = (directions * scales) @ directions.T
    return matrix.float()


def _sample_passages(setup: Setup) -> Iterator[TokenizedText]:
    """Yield the positives of training samples at even steps through all sources, replayed tonight or not."""
    manifest = setup.manifest
    if manifest.choice:
        _, manifest = read_manifest(manifest_path(setup.store, manifest.choice.prepared))
    sampler = GroupSampler(setup.store, manifest.recipes[manifest.kind], manifest.sources)
    step = math.ceil(sum(group.samples for group in manifest.groups("train")) / _MAX_PASSAGES)
    for index, source in enumerate(manifest.sources):
        for row in islice(read_rows(setup.store, source.train), 0, None, step):
            yield sampler.load_texts(sampler.sample(row), index)[1]
