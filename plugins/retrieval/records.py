"""Retrieval's records and samples."""

from typing import Literal

from msgspec import Struct

from headrace.store.hashing import fingerprint

FIELDS = (
    *("query", "pos", "neg", "pos_scores", "neg_scores", "prompt", "answer", "neg_answer"),
    *("type", "batch_size", "train_group_size", "text"),
)

DataType = Literal["normal", "only_1neg", "symmetric_class", "symmetric_sts", "symmetric_clustering"]


def text_key(text: str) -> int:
    """Names a passage or query by its content, so that equal texts are one wherever they occur."""
    return int.from_bytes(fingerprint(text.encode())[:8], "little")


class Frame(Struct, frozen=True, array_like=True, gc=False):
    """What an instruction puts around a text."""

    before: str = ""
    after: str = ""

    @property
    def key(self) -> int:
        """A passage in this frame has the key `text_key(passage) ^ key`."""
        return text_key(f"{self.before}\0{self.after}")


class Group(Struct, tag=True, array_like=True, gc=False):
    """A query and its passages."""

    query: str
    positives: list[str]
    negatives: list[str] = []
    positive_scores: list[float] = []
    negative_scores: list[float] = []
    """A teacher's, one for each passage, or none at all."""
    prompt: str | None = None
    answer: str = ""
    negative_answers: list[str] = []
    data_type: DataType = "normal"
    batch_size: int = 0
    group_size: int = 0
    known: list[int] = []
    """The keys of further passages that must not be this query's negatives."""
    crop: int = 0
    """If not 0, `query` is a document, and each batch cuts two spans of at most this many tokens from it."""
    id: str = ""
    side: Literal["train", "held_out"] | None = None
    judgments: dict[str, int] = {}
    """For a query of a judged collection, the grade of each document, by id."""


class Sample(Struct, omit_defaults=True, gc=False):
    group: Group
    query_frame: Frame
    passage_frame: Frame
    mined: list[int] = []
    """The keys of negatives that follow the group's own."""
    in_batch: bool = True
    bucket: int = 0
    batch_rows: int = 0
    batch_divisor: int = 1
