"""The retrieval keys of a job. docs/retrieval.md describes them."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from headrace.plugin import Settings
from headrace.plugins.fields import check_fields
from headrace.plugins.retrieval.records import FIELDS, Frame

MEASURES = ("ndcg@10", "map", "mrr@10", "recall@100")


class Mining(Settings):
    model: str = "bm25"
    ranks: tuple[NonNegativeInt, PositiveInt] = (10, 210)
    count: PositiveInt = 15
    below: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.ranks[0] >= self.ranks[1]:
            raise ValueError("`ranks` is [first, end], and the first must be the lower.")
        return self


class Clustering(Settings):
    model: str | None = None
    size: PositiveInt = 256


class SmallSources(Settings):
    below: PositiveInt
    policy: Literal["merge", "drop"] = "merge"


class RetrievalSettings(Settings):
    query_len: Annotated[int, Field(ge=2)] | None = None
    batching: Literal["mixed", "same_source", "clustered"] = "mixed"
    clusters: Clustering = Clustering()
    small_sources: SmallSources | None = None
    pooling: Literal["cls", "mean", "max", "lasttoken", "weightedmean"] | None = None
    normalize: bool | None = None
    ignore_identical_ids: bool = False
    trust_remote_code: bool = False
    fast_tokenizer: bool = True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.small_sources and self.batching != "same_source":
            raise ValueError("`small_sources` goes with `batching: same_source`.")
        if self.clusters != Clustering() and self.batching != "clustered":
            raise ValueError("`clusters` goes with `batching: clustered`.")
        return self


class RetrievalOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    eval_split: str | None = None
    min_grade: PositiveInt = 1
    group_size: PositiveInt = 8
    batch_size: PositiveInt | None = None
    no_in_batch_neg: bool = False
    query_instruction: str | None = None
    query_format: str = "{instruction}{text}"
    passage_instruction: str | None = None
    passage_format: str = "{instruction}{text}"
    mine: Mining | None = None
    teacher: str | None = None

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
    distill: Literal["kl_div", "m3"] | None = None
    m3_weights: Literal["teacher", "equal"] = "teacher"
    m3_soften: bool = False
    answer_norm: Annotated[float, Field(ge=0)] = 0.0
    guide: str | None = None
    gradient_cache: bool = False
