"""The retrieval keys of a job."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.retrieval.records import FIELDS, Frame

MEASURES = ("ndcg@10", "map", "mrr@10", "recall@100")


class Mining(Settings):
    model: str = "bm25"
    """`bm25`, or an embedder."""
    ranks: tuple[NonNegativeInt, PositiveInt] = (10, 210)
    """The window to draw from, counted from 0."""
    count: PositiveInt = 15
    """Negatives for each query."""
    below: Annotated[float, Field(gt=0, le=1)] | None = None
    """Keeps only those that score under this share of the weakest positive's score."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.ranks[0] >= self.ranks[1]:
            raise ValueError("`ranks` is [first, end], and the first must be the lower.")
        return self


class Clustering(Settings):
    model: str | None = None
    """A frozen embedder. Default: the job's."""
    size: PositiveInt = 256
    """The pairs in a cluster."""


class SmallSources(Settings):
    below: PositiveInt
    """A file with fewer groups is small."""
    policy: Literal["merge", "drop"] = "merge"
    """`merge` batches such files together, and `drop` leaves them out."""


class RetrievalSettings(Settings):
    query_len: Annotated[int, Field(ge=2)] | None = None
    """Tokens of a query or answer. Default: `seq_len`."""
    batching: Literal["mixed", "same_source", "clustered"] = "mixed"
    """`mixed`, `same_source` or `clustered`. See [Batches](data/retrieval.md#batches)."""
    clusters: Clustering = Clustering()
    """For `batching: clustered`."""
    small_sources: SmallSources | None = None
    """For `batching: same_source`."""
    pooling: Literal["cls", "mean", "max", "lasttoken", "weightedmean"] | None = None
    """`cls`, `mean`, `max`, `lasttoken` or `weightedmean`. Default: the model's."""
    normalize: bool | None = None
    """Whether vectors have length 1. Default: the model's."""
    ignore_identical_ids: bool = False
    """In scoring, leaves out a document whose id is the query's."""
    trust_remote_code: bool = False
    """Lets models run their own code."""
    fast_tokenizer: bool = True
    """false always uses `tokenizers`. See [Tokenizing](data/chat.md#tokenizing)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.small_sources and self.batching != "same_source":
            raise ValueError("`small_sources` goes with `batching: same_source`.")
        if self.clusters != Clustering() and self.batching != "clustered":
            raise ValueError("`clusters` goes with `batching: clustered`.")
        return self


class RetrievalOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to your own keys, as in `{prompt: question, completion:
    answers.text.0}`."""
    eval_split: str | None = None
    """`holdout` scores the job's held-out share of the train queries, for tuning. Default: `dev`, else
    `test`, else `holdout`."""
    min_grade: PositiveInt = 1
    """The lowest grade of a positive."""
    group_size: PositiveInt = 8
    """One positive and the rest negatives. Without negatives, a group is its positive."""
    batch_size: PositiveInt | None = None
    """Queries in a step of this source, unless batches are mixed. Default: `rows_per_step`."""
    no_in_batch_neg: bool = False
    """Scores a query against its own group only. So does a file or folder name that ends so."""
    query_instruction: str | None = None
    """Goes with each query and answer, unless the row has a `prompt`. Default: the model's prompt."""
    query_format: str = "{instruction}{text}"
    """Joins the two, where there is an instruction."""
    passage_instruction: str | None = None
    """Goes with each passage. Default: the model's prompt."""
    passage_format: str = "{instruction}{text}"
    """Likewise."""
    mine: Mining | None = None
    """Mines hard negatives. `{}` takes the defaults."""
    teacher: str | None = None
    """A cross-encoder, whose logits score each positive and negative."""

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)

    @field_validator("query_format", "passage_format")
    @classmethod
    def _has_both_places(cls, form: str) -> str:
        if form.count("{}") == 2:  # as FlagEmbedding writes it
            form = form.replace("{}", "{instruction}", 1).replace("{}", "{text}")
        if sorted(re.findall(r"\{instruction\}|\{text\}", form)) != ["{instruction}", "{text}"]:
            raise ValueError("a format holds {instruction} and {text}, once each.")
        return form


def frame_of(instruction: str, form: str) -> Frame:
    """With no instruction, nothing is added."""
    before, _, after = form.partition("{text}") if instruction else ("", "", "")
    return Frame(before.replace("{instruction}", instruction), after.replace("{instruction}", instruction))


class ContrastiveSettings(Settings):
    temperature: PositiveFloat = 0.05
    """Divides the dot products."""
    distill: Literal["kl_div", "m3"] | None = None
    """`kl_div` adds the cross-entropy between the teacher's and the student's softmax over the group. `m3`
    makes each member the target in turn, in the teacher's order, with earlier ones masked. Passages without a
    score, such as mined ones, stay plain negatives."""
    m3_weights: Literal["teacher", "equal"] = "teacher"
    """Weights those terms by the teacher's softmax, or `equal`ly."""
    m3_soften: bool = False
    """A positive's score p at or above the best negative's m becomes 0.8p + 0.2m."""
    answer_norm: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the squared distance of an answer's norm from 1."""
    guide: str | None = None
    """A frozen embedder. Negatives that it rates at least as high as the positive are masked."""
    gradient_cache: bool = False
    """Encodes twice, so that memory holds one sub-batch's activations. `micro_rows` then counts its texts."""
