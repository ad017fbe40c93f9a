"""The types that retrieval stores between steps: each `Record` becomes groups, and each group a `Sample`."""

from typing import Literal

from msgspec import Struct

from headrace.plugins.documents.blocks import Block, Unit
from headrace.plugins.language.documents import Document
from headrace.store.hashing import fingerprint

FIELDS = (
    *("query", "pos", "neg", "pos_scores", "neg_scores", "prompt", "answer", "neg_answer"),
    *("type", "batch_size", "train_group_size", "score", "text", "document"),
)
"""The names that a source's `fields` may map to other keys of its records."""

PAIR_ORIGINS = FROM_HEADING, FROM_CROP, FROM_MODEL = "heading", "crop", "model-written"
"""Where the query of a pair that is made without labels comes from."""

DataType = Literal["normal", "only_1neg", "symmetric_class", "symmetric_sts", "symmetric_clustering"]
"""The values of FlagEmbedding's `type`, which changes a record's group size, batch size or instruction."""


def text_key(text: str) -> int:
    """Return a 64-bit hash that identifies a passage or query, so that equal texts are one everywhere."""
    return int.from_bytes(fingerprint(text.encode())[:8], "little")


class Frame(Struct, frozen=True, array_like=True, gc=False):
    """An instruction, formatted as the strings that go before and after a query or passage."""

    before: str = ""
    after: str = ""

    @property
    def key(self) -> int:
        """The frame's hash. A passage in this frame has the *framed key* `text_key(passage) ^ key`."""
        return text_key(f"{self.before}\0{self.after}")


class Group(Struct, tag=True, array_like=True, gc=False):
    """A query with its positive and negative passages. Every layout is parsed into this record.

    The class name and the order of the fields are stored.
    """

    query: str
    positives: list[str]
    negatives: list[str] = []
    positive_scores: list[float] = []
    """A teacher's score for each positive, or empty if there are no scores."""
    negative_scores: list[float] = []
    """The same for the negatives. The `teach` stage appends the scores of `Sample.mined`."""
    prompt: str | None = None
    """The query's instruction, which overrides the job's and the model's."""
    answer: str = ""
    """An answer to the query, which adds the answer terms to the loss."""
    negative_answers: list[str] = []
    data_type: DataType = "normal"
    batch_size: int = 0
    """The queries in a step, or 0 if the record does not set it. The source's `batch_size` overrides it."""
    group_size: int = 0
    """The passages to sample for the query, or 0 to use the source's `group_size`."""
    known_positives: list[int] = []
    """The keys of further known positives, which must never be this query's negatives."""
    crop: int = 0
    """If not 0, `query` is a document, and each batch cuts two spans of at most this many tokens from it."""
    id: str = ""
    """A collection's id for the query. For a pair that is made from a document, one of `PAIR_ORIGINS`."""
    split: Literal["train", "held_out"] | None = None
    """The split that a collection's qrels assign the query to, or None to let `holdout` decide."""
    judgments: dict[str, int] = {}
    """For a query of a collection, the relevance grade of each judged document, by document id."""


class Question(Struct, tag=True, array_like=True, gc=False):
    """A query that points into the job's documents. The `documents` stage turns it into a `Group`."""

    query: str
    paths: list[str]
    """The documents that answer it, as the record names them."""
    quotes: list[str]
    """Its answer, in the words of a document."""


class Passage(Struct, array_like=True, gc=False):
    """A stretch of one section of a document. It has no line breaks, and single spaces."""

    headings: list[str]
    """The title, and the headings down to the section's own."""
    body: str
    position: int
    """The line, page or paragraph at which it starts."""
    questions: list[str] = []
    """Those that a model has written for it, and that find it."""

    @property
    def text(self) -> str:
        """What is embedded and searched: the headings on one line, and then the body."""
        return f"{' > '.join(self.headings)}\n{self.body}" if self.headings else self.body


class Page(Struct, tag=True, array_like=True, gc=False):
    """One file of the `documents` source. The `documents` stage replaces its blocks by passages."""

    unit: Unit
    blocks: list[Block]
    passages: list[Passage] = []


Record = Group | Document | Question | Page


class Sample(Struct, omit_defaults=True, gc=False):
    """A group with its instructions, and with what the stages add to it. The field names are stored."""

    group: Group
    query_frame: Frame
    passage_frame: Frame
    mined: list[int] = []
    """The keys of mined hard negatives. They come after `group.negatives`."""
    in_batch: bool = True
    """Whether the query is also scored against in-batch negatives, and not only against its group."""
    bucket: int = 0
    """Unless batches are mixed, all samples of a step have the same bucket."""
    batch_rows: int = 0
    """The bucket's batch size, or 0 for `rows_per_step // batch_divisor`."""
    batch_divisor: int = 1
