"""An embedder that is not trained, as its own configuration describes it."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from numpy.typing import NDArray

from headrace.models import Model
from headrace.models.precision import pick_device
from headrace.parallel.pool import Pool
from headrace.plugins.retrieval.embedder import Embedder, load_network
from headrace.plugins.retrieval.tokenizer import Text, own_configuration
from headrace.plugins.retrieval.vector_cache import VectorCache
from headrace.store import Store


class Frozen:
    """It loads on first use. Sent to another machine, it loads once there."""

    def __init__(
        self, model: Model, store: Store, device: str, trust_remote_code: bool, pool: Pool | None = None
    ) -> None:
        self._model, self._store, self._device, self._trust = model, store, device, trust_remote_code
        self._pool, self._prompts = pool or Pool(1), own_configuration(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _here, (self._model, self._model.identity, self._store, self._device, self._trust)

    @cached_property
    def embedder(self) -> Embedder:
        with torch.random.fork_rng([]):
            return Embedder(
                load_network(self._model, pick_device(self._device), trust_remote_code=self._trust)
            ).eval()

    @cached_property
    def _cache(self) -> VectorCache:
        return self.embedder.cache(self._store, self._model.identity)

    def embed(self, contents: Sequence[str], role: str, *, keep: bool = True) -> torch.Tensor:
        """`role` is `query` or `passage`."""
        texts = self.embedder.tokenize(contents, self._prompts[role])
        return self.embedder.embed(texts, self._cache if keep else None, self._spread)

    def _spread(self, chunks: list[list[Text]]) -> Iterator[NDArray[Any]]:
        return self._pool.map(
            _vectors, [(self, chunk, self.embedder.bf16) for chunk in chunks], "embed", model=True
        )


def _vectors(frozen: Frozen, texts: list[Text], bf16: bool) -> NDArray[Any]:
    frozen.embedder.bf16 = bf16  # as the cache's key says
    return frozen.embedder.vectors(texts)


@lru_cache(1)
def _here(model: Model, identity: str, *rest: Any) -> Frozen:
    return Frozen(model.here(identity), *rest)
