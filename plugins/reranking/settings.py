"""The job keys of the `reranking` kind and the `listwise` objective."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from headrace.plugin import Settings
from headrace.plugins.retrieval.settings import FIRST_STAGE, Mining, Pairs, SearchOptions, SearchSettings


class RerankingSettings(SearchSettings):
    """The reranking keys at the top of a job."""

    first_stage: Annotated[str, Field(min_length=1)] = "bm25"
    """What finds the passages to rerank: `bm25`, an embedder's name or path, or `job:NAME` for the current
    model of a retrieval job in the same store."""
    depth: Annotated[int, Field(ge=2, le=1000)] = 100
    """How many of the first stage's passages are reranked for each query."""


class RerankingMining(Mining):
    """The keys under a reranker's `mine`."""

    model: str = FIRST_STAGE
    """What ranks the passages for each query: `first_stage`, or any value that that key takes."""
    ranks: tuple[NonNegativeInt, PositiveInt] = (0, 30)
    """The window of ranks that negatives are drawn from, as `[first, end]`. Ranks count from 0, and `end` is
    excluded."""


class RerankingPairs(Pairs):
    """The keys under a reranker's `pairs`."""

    headings: bool = False
    """Whether a heading is a query for its section's first passage. A reranker can tell such a positive by
    its missing heading."""


class RerankingOptions(SearchOptions):
    """The reranking keys of a source. At the top of a job, they are the defaults for all sources."""

    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of passages that are sampled for a query in a step: one positive, and the rest negatives."""
    pairs: RerankingPairs = RerankingPairs()
    """With `use: documents`, the [training pairs](data/documents.md#training-pairs) to make from them."""
    mine: RerankingMining | None = RerankingMining()
    """Mines hard negatives for the training queries. With null, only the records' own are used."""


class ListwiseSettings(Settings):
    """The keys of the `listwise` objective, under `train`."""

    distill: Literal["kl_div"] | None = None
    """`kl_div` adds the cross-entropy between the teacher's and the student's softmax over the group."""
