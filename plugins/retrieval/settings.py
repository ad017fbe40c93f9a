"""The job keys of the `retrieval` kind and the `contrastive` objective."""

import re
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from headrace.models.server import check_url
from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.retrieval.records import FIELDS, Frame
from headrace.settings.secrets import check_reference

Measure = Literal["ndcg@10", "map", "mrr@10", "recall@100"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
"""The metrics that are computed for each query, and that a gate can compare. The first is its default."""


FIRST_STAGE = "first_stage"
"""The `mine.model` that stands for a reranker's first stage."""


class Mining(Settings):
    """The keys under `mine`, which say how hard negatives are mined."""

    model: str = "bm25"
    """What ranks the passages for each query: `bm25`, an embedder's name or path, or `job:NAME`."""
    ranks: tuple[NonNegativeInt, PositiveInt] = (10, 210)
    """The window of ranks that negatives are drawn from, as `[first, end]`. Ranks count from 0, and `end` is
    excluded."""
    count: PositiveInt = 15
    """The number of negatives to mine for each query."""
    below: Annotated[float, Field(gt=0, le=1)] | None = None
    """A mined negative must score less than this fraction of the score of the query's weakest positive. This
    filters out likely false negatives."""

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if self.ranks[0] >= self.ranks[1]:
            raise ValueError("`ranks` is [first, end], and the first must be the lower.")
        return self


class Clustering(Settings):
    """The keys under `clusters`, which say how pairs are clustered."""

    model: str | None = None
    """The frozen embedder whose embeddings are clustered. Default: the job's model."""
    size: PositiveInt = 256
    """The average number of query-passage pairs in a cluster."""


class SmallSources(Settings):
    """The keys under `small_sources`, which say what happens to files with few groups."""

    below: PositiveInt
    """A file counts as small if it has fewer training groups than this."""
    policy: Literal["merge", "drop"] = "merge"
    """`merge` batches the training groups of small files together, and `drop` leaves them out."""


class SearchSettings(Settings):
    """The keys at the top of a job that embedders and rerankers share."""

    query_len: Annotated[int, Field(ge=2)] | None = None
    """The most tokens in a query or answer. Longer ones are truncated. Default: `seq_len`."""
    ignore_identical_ids: bool = False
    """Whether evaluation ignores a retrieved document that has the same id as the query."""
    trust_remote_code: bool = False
    """Whether the job's models may run the Python code that comes with them."""
    fast_tokenizer: bool = True
    """Whether to use the faster tokenizer where it gives the same ids. With false, the `tokenizers` library
    encodes everything. See [Tokenizing](data/chat.md#tokenizing)."""


class RetrievalSettings(SearchSettings):
    """The retrieval keys at the top of a job."""

    batching: Literal["mixed", "same_source", "clustered"] = "mixed"
    """Where the queries of one step come from: anywhere (`mixed`), one file (`same_source`), or one cluster
    of similar pairs (`clustered`). See [Batches](data/retrieval.md#batches)."""
    clusters: Clustering = Clustering()
    """How pairs are clustered for `batching: clustered`."""
    small_sources: SmallSources | None = None
    """What `batching: same_source` does with files that have few groups."""
    pooling: Literal["cls", "mean", "max", "lasttoken", "weightedmean"] | None = None
    """How token embeddings are pooled into one for the text: `cls`, `mean`, `max`, `lasttoken` or
    `weightedmean`. Default: the model's."""
    normalize: bool | None = None
    """Whether embeddings are scaled to length 1, which makes scores cosine similarities. Default: the
    model's."""

    @model_validator(mode="after")
    def _check_batching(self) -> Self:
        if self.small_sources and self.batching != "same_source":
            raise ValueError("`small_sources` goes with `batching: same_source`.")
        if self.clusters != Clustering() and self.batching != "clustered":
            raise ValueError("`clusters` goes with `batching: clustered`.")
        return self


class QuestionWriter(Settings):
    """The keys under `pairs.questions`, which name the model that writes questions for the passages."""

    model: str | None = None
    """A chat model's folder or hub name, or with `url` its name on that server. Default: the only one that
    the server lists."""
    url: Annotated[str, AfterValidator(check_url)] | None = None
    """The address of an OpenAI-compatible API, such as `http://localhost:8000/v1`. Default: the model runs on
    this machine."""
    api_key: Annotated[str, AfterValidator(check_reference)] | None = None
    """Where the key is: `env://VARIABLE`, or `secret://BLOCK` for a Prefect Secret block. Default:
    `OPENAI_API_KEY` in the environment, if it is set."""
    count: Annotated[int, Field(ge=1, le=20)] = 2
    """The number of questions to ask for, for each passage."""
    found_within: PositiveInt = 5
    """A question is dropped unless BM25 or the base embedder ranks its passage this high."""
    max_tokens: PositiveInt | None = None
    """The most tokens that the model may write for one passage, reasoning included. Default: 40 for each
    question on this machine, and 2,048 on a server."""

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if not (self.model or self.url):
            raise ValueError("name the `model` that writes them, or the `url` of a server.")
        if self.api_key and not self.url:
            raise ValueError("`api_key` goes with `url`.")
        return self


class Pairs(Settings):
    """The keys under `pairs`, which say how training pairs are made from documents."""

    headings: bool = True
    """Whether a heading is a query for its section's first passage."""
    crops: NonNegativeInt = 1
    """How many sentences of each passage are a query for the rest of it."""
    questions: QuestionWriter | None = None
    """Has a model write questions for each passage."""


class SearchOptions(Settings):
    """The keys of a source that embedders and rerankers share."""

    fields: dict[str, str] = Field(default_factory=dict)
    """Maps the names that the kind knows to the keys of your records, as in `{query: question, pos:
    passage}`. `group` names the key of a record's [topic](held-out.md#topics)."""
    eval_split: str | None = None
    """The split of a collection's qrels to evaluate on. `holdout` evaluates on the job's held-out fraction of
    the train queries, which suits tuning. Default: `dev`, else `test`, else `eval`, else `holdout`."""
    min_grade: PositiveInt = 1
    """The lowest relevance grade that makes a judged document a positive. Lower grades make negatives."""
    min_score: float = 0.5
    """The lowest `label` or `score` at which a pair counts as related. Other pairs are dropped."""
    group_size: PositiveInt = 8
    """The number of passages that are sampled for a query in a step: one positive, and the rest negatives. A
    query without negatives gets only its positive."""
    mine: Mining | None = None
    """Mines hard negatives for the training queries. `{}` turns mining on with its defaults."""
    teacher: str | None = None
    """A cross-encoder that scores each training query's positives and negatives. `train.distill` learns from
    its logits."""

    passage_len: Annotated[int, Field(ge=16)] | None = Field(None, exclude_if=lambda value: value is None)
    """With `use: documents`, the most tokens in a [passage](data/documents.md#passages), with its headings.
    Default: 160, or less if `seq_len` needs that."""
    pairs: Pairs = Field(Pairs(), exclude_if=lambda value: value == Pairs())
    """With `use: documents`, the [training pairs](data/documents.md#training-pairs) to make from them."""

    @field_validator("fields")
    @classmethod
    def _check_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, FIELDS)


class RetrievalOptions(SearchOptions):
    """The retrieval keys of a source. At the top of a job, they are the defaults for all sources."""

    batch_size: PositiveInt | None = None
    """The number of queries in a step from this source. It is ignored with `batching: mixed`. Default:
    `rows_per_step`."""
    no_in_batch_neg: bool = False
    """Whether each query is scored only against its own group, without in-batch negatives. A file or folder
    whose name ends in `no_in_batch_neg` always is."""
    query_instruction: str | None = None
    """The instruction for each query and answer. A record's `prompt` overrides it. Default: the model's
    prompt."""
    query_format: str = "{instruction}{text}"
    """How the instruction and a query are joined, if the job or the record gives an instruction. Must contain
    `{instruction}` and `{text}` once each."""
    passage_instruction: str | None = None
    """The instruction for each passage. Default: the model's prompt."""
    passage_format: str = "{instruction}{text}"
    """How `passage_instruction` and a passage are joined. Must contain `{instruction}` and `{text}` once
    each."""

    @field_validator("query_format", "passage_format")
    @classmethod
    def _check_placeholders(cls, template: str) -> str:
        if template.count("{}") == 2:  # FlagEmbedding's formats have two positional placeholders
            template = template.replace("{}", "{instruction}", 1).replace("{}", "{text}")
        if sorted(re.findall(r"\{instruction\}|\{text\}", template)) != ["{instruction}", "{text}"]:
            raise ValueError("a format holds {instruction} and {text}, once each.")
        return template


def format_instruction(instruction: str, template: str) -> Frame:
    """Fill in a `query_format` or `passage_format`. An empty instruction adds nothing to the text."""
    if not instruction:
        return Frame()
    before, _, after = template.partition("{text}")
    return Frame(before.replace("{instruction}", instruction), after.replace("{instruction}", instruction))


class ContrastiveSettings(Settings):
    """The keys of the `contrastive` objective, under `train`."""

    temperature: PositiveFloat = 0.05
    """The softmax temperature. Dot products of embeddings are divided by it."""
    distill: Literal["kl_div", "m3"] | None = None
    """The loss that learns from a teacher's scores. `kl_div` adds the cross-entropy between the teacher's and
    the student's softmax over the group. `m3` makes each passage of the group the target in turn, first the
    positive and then in the teacher's order, with the earlier ones masked. Passages without a score, such as
    negatives that were mined without a `teacher`, stay plain negatives."""
    m3_weights: Literal["teacher", "equal"] = "teacher"
    """How `distill: m3` weights its targets: by the softmax of the teacher's scores (`teacher`), or uniformly
    (`equal`)."""
    m3_soften: bool = False
    """Whether `distill: m3` softens the teacher's score p of a positive. If p is at least the best negative's
    score m, it becomes 0.8p + 0.2m."""
    answer_norm: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the penalty (norm - 1)^2 on each answer's embedding before normalization."""
    guide: str | None = None
    """A frozen embedder that finds false negatives. A negative is masked if the guide scores it at least as
    high as the positive."""
    gradient_cache: bool = False
    """Whether to use gradient caching, which encodes every text twice so that memory holds the activations
    of only one micro-batch. `micro_rows` counts the texts in a micro-batch."""
    matryoshka: list[PositiveInt] = Field(default_factory=list, exclude_if=lambda value: not value)
    """Sizes to which the vectors may be [cut short](training.md#shorter-vectors), such as `[64, 128]`. Each
    is trained beside the whole vector, and scored as `ndcg@10/SIZE`."""
    whiten: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the model gains a fixed last layer that [damps what all passages
    share](training.md#whitening). `init` turns it on for documents."""

    @field_validator("matryoshka")
    @classmethod
    def _sort_sizes(cls, sizes: list[int]) -> list[int]:
        return sorted(set(sizes))
