"""An embedder that is only used for inference: to mine negatives, to cluster, or as the guide."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from numpy.typing import NDArray

from headrace.models import Model
from headrace.models.loading import LoadOptions
from headrace.parallel.pool import Pool
from headrace.plugins.retrieval.embedder import Embedder, load_network
from headrace.plugins.retrieval.tokenizer import Role, TokenizedText, read_input_config
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.store import Store


class FrozenEmbedder:
    """Embeds strings with the tokenizer, prompts and pooling of the model's configuration, not of the job.

    The model is loaded on first use. Pickling sends only a reference to it, and the receiving process loads
    it once for all calls.
    """

    def __init__(
        self,
        model: Model,
        store: Store,
        device: str,
        trust_remote_code: bool,
        pool: Pool | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._dtype = dtype
        self._model = model
        self._store = store
        self._device = device
        self._trust_remote_code = trust_remote_code
        self._pool = pool or Pool(1)
        self._prompts = read_input_config(model).prompts

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._model, self._model.identity, self._store, self._device, self._trust_remote_code
        return _unpickle, (
            *arguments,
            self.embedder.dtype,
        )  # it is in the cache key, so every node must use it

    @cached_property
    def embedder(self) -> Embedder:
        options = LoadOptions.for_inference(device_name=self._device)
        options = replace(options, dtype=self._dtype or options.dtype)
        return load_frozen(self._model, options, self._trust_remote_code)

    @cached_property
    def _cache(self) -> VectorCache:
        return self.embedder.open_cache(self._store, self._model.identity)

    def embed(self, contents: Sequence[str], role: Role, *, use_cache: bool = True) -> torch.Tensor:
        """Return the embeddings `[texts, dim]` of texts that take the model's prompt for `role`."""
        texts = self.embedder.tokenize(contents, self._prompts[role])
        return self.embedder.embed(texts, self._cache if use_cache else None, self._encode_in_pool)

    def _encode_in_pool(self, chunks: list[list[TokenizedText]]) -> Iterator[NDArray[Any]]:
        calls = [(self, chunk) for chunk in chunks]
        return self._pool.map(_encode, calls, "embed", runs_model=True)


def load_frozen(
    model: Model,
    options: LoadOptions,
    trust_remote_code: bool,
    pooling: str | None = None,
    normalize: bool | None = None,
) -> Embedder:
    """Load an embedder in eval mode, and leave torch's CPU random state as it was."""
    with torch.random.fork_rng([]):
        network = load_network(model, options, trust_remote_code)
        return Embedder(network, options.dtype, pooling, normalize).eval()


def _encode(frozen: FrozenEmbedder, texts: list[TokenizedText]) -> NDArray[Any]:
    return frozen.embedder.encode(texts)


@lru_cache(1)
def _unpickle(
    model: Model, identity: str, store: Store, device: str, trust_remote_code: bool, dtype: torch.dtype
) -> FrozenEmbedder:
    """Return this process's copy of the embedder, after checking that this machine has the same model."""
    return FrozenEmbedder(model.find_locally(identity), store, device, trust_remote_code, dtype=dtype)
