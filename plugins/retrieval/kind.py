"""The retrieval kind."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.plans.batch import Collator
from headrace.plugin import Guess, Invalid, Kind, Notes, Peek, Tokenized, View
from headrace.plugins.fields import as_record, check_found
from headrace.plugins.guessing import likely_fields, likely_split, parsed, unused_keys
from headrace.plugins.language.documents import Document
from headrace.plugins.retrieval import layouts, rows
from headrace.plugins.retrieval.batching import batches
from headrace.plugins.retrieval.clustering import cluster
from headrace.plugins.retrieval.collection import JUDGED
from headrace.plugins.retrieval.mining import mine
from headrace.plugins.retrieval.passages import Passages, passages
from headrace.plugins.retrieval.qrels import qrels
from headrace.plugins.retrieval.records import Frame, Group, Sample
from headrace.plugins.retrieval.sampling import Drawer
from headrace.plugins.retrieval.settings import RetrievalOptions, RetrievalSettings, frame_of
from headrace.plugins.retrieval.teacher import teach
from headrace.plugins.retrieval.tokenizer import Tokenizer, own_configuration
from headrace.shards import Shard
from headrace.shards.parts import Listing
from headrace.steps.stage import HasStages, Stage
from headrace.tokenizer.resolve import resolve_tokenizer
from headrace.tokenizer.vocabulary import load_vocabulary

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry, Split
    from headrace.plans.plan import Row
    from headrace.plugin.job_info import JobInfo
    from headrace.shards.accounting import Account
    from headrace.store import Store

DEFAULT_SEQ_LEN = 512

_SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_QUERY_KEYS = ("query", "question", "anchor", "title")
_PASSAGE_KEYS = ("passage", "context", "document", "answer")


class Retrieval(HasStages, Kind[Group | Document, Sample]):
    """Queries with passages, or judged collections. Trains a text embedder."""

    Settings = RetrievalSettings
    Options = RetrievalOptions
    record_type = Group | Document
    sample_type = Sample
    objective = "contrastive"
    batch_keys = frozenset({"texts"})
    source = "collection"
    unit = "passages"

    @classmethod
    def resolve(cls, job: JobInfo, settings: RetrievalSettings, store: Store) -> dict[str, Any]:
        model = job.base_model
        tokenizer = resolve_tokenizer(model, store, fast=settings.fast_tokenizer)
        vocabulary, own = load_vocabulary(store, tokenizer.vocabulary), own_configuration(model)
        seq_len = job.seq_len or min(
            DEFAULT_SEQ_LEN, own["limit"] or DEFAULT_SEQ_LEN, vocabulary.context or DEFAULT_SEQ_LEN
        )
        limits = {"seq_len": seq_len, "query_len": settings.query_len or seq_len}
        for name, limit in limits.items():
            if limit > (vocabulary.context or limit):
                raise JobError(
                    f"{name}: {limit} is more than the {vocabulary.context} positions that {job.model} has."
                )
            if limit <= len(vocabulary.prefix) + len(vocabulary.suffix):
                raise JobError(f"{name}: {limit} leaves no room beside the special tokens.")
        # The saved model gets the instructions of the first source that is scored, or else of the first.
        options = RetrievalOptions.model_validate(min(job.sources, key=lambda s: s.role != "eval").options)
        query, passage = _frames(options, own, None)
        return {
            **settings.model_dump(
                include={"pooling", "normalize", "ignore_identical_ids", "trust_remote_code"}
            ),
            **limits,
            "vocabulary": tokenizer.vocabulary,
            "fast": tokenizer.fast,
            "lower_case": own["lower_case"],
            "prompts": {"query": own["query"], "passage": own["passage"]},
            "saved_prompts": {
                "query": [query.before, query.after],
                "document": [passage.before, passage.after],
            },
            "bucketed": settings.batching != "mixed",
        }

    @property
    def capacity(self) -> int:
        return 1

    @property
    def bucketed(self) -> bool:
        return bool(self.recipe["bucketed"])

    @classmethod
    def stages(cls, settings: RetrievalSettings, options: RetrievalOptions, listing: Listing) -> list[Stage]:
        wanted = [
            (JUDGED in listing.marks, Stage("qrels", "parse", qrels)),
            (options.mine, Stage("mine", "tokenize", mine)),
            (options.teacher, Stage("teach", "tokenize", teach)),
            (settings.batching == "clustered", Stage("cluster", "tokenize", cluster)),
            (True, Stage("batches", "tokenize", batches)),
            (True, Stage("passages", "tokenize", passages)),
        ]
        return [stage for needed, stage in wanted if needed]

    @classmethod
    def parse(cls, raw: object, options: RetrievalOptions, notes: Notes) -> Group | Document:
        return (
            raw
            if isinstance(raw, Group)
            else layouts.parse_record(as_record(raw, options.fields, notes), notes)
        )

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        records = parsed(cls, peek)
        if JUDGED in peek.marks or any(isinstance(record, Group) for record in records):
            return Guess(3, _SMALL_MODEL, cuts=True)
        fields = likely_fields(peek, query=_QUERY_KEYS, pos=_PASSAGE_KEYS)
        if fields and parsed(cls, peek, fields=fields):
            return Guess(0, _SMALL_MODEL, {"fields": fields}, cuts=True, remark=unused_keys(peek, fields))
        return Guess(0, _SMALL_MODEL, likely_split(peek), {"augment": ["crop"]}) if records else None

    @classmethod
    def split_key(cls, record: Group | Document) -> bytes | None:
        return record.query.encode() if isinstance(record, Group) else None

    @classmethod
    def side(cls, record: Group | Document) -> Split | None:
        return record.side if isinstance(record, Group) else None

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        check_found(options.fields, account)

    def convert(self, record: Group | Document, notes: Notes) -> list[Sample]:
        if isinstance(record, Document):
            raise Invalid("text without a query", "add `augment: [crop]` to make pairs from unlabelled text")
        notes["negatives that are also positives, not used"] += len(
            set(record.negatives) & set(record.positives)
        )
        notes["negative answers without an answer, not used"] += (
            0 if record.answer else len(record.negative_answers)
        )
        query, passage = _frames(self.options, self.recipe["prompts"], record.prompt)
        symmetric = record.data_type in ("symmetric_sts", "symmetric_clustering")
        return [Sample(record, query, query if symmetric else passage)]

    def tokenize(self, samples: list[Sample], notes: Notes, *, exact: bool) -> Tokenized:
        return rows.tokenize(self.store, self.recipe, self.options, samples, notes, exact)

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.retrieval.collate import collate  # pool workers do without torch

        return partial(collate, drawer=Drawer(self.store, self.recipe, manifest.sources))

    def show(self, source: SourceEntry, sample: Row) -> View:
        row, drawer = rows.read_row(*sample.samples[0]), Drawer(self.store, self.recipe, [source])
        decode = Tokenizer(self.store, self.recipe).encoder.decode
        if row.crop:
            ids = [text.ids.tolist() for text in drawer.texts(drawer.draw(row, 0, 0), 0)]
            parts = {"query": ids[:1], "positives": ids[1:], "negatives": [], "answers": []}
        else:
            stored = drawer.passages[0]
            positives, negatives = (
                [text.ids.tolist() for text in stored.get(keys, row.passage_frame)]
                for keys in (row.positives, row.negatives)
            )
            parts = {
                "query": row.input_ids[:1],
                "positives": positives,
                "negatives": negatives,
                "answers": row.input_ids[1:],
            }
        texts = {name: [decode(ids) for ids in each] for name, each in parts.items()}
        segments = [
            segment
            for name, each in texts.items()
            for text in each
            for segment in (
                (f"{name.removesuffix('s')}: ", False),
                (text, name in ("query", "positives")),
                ("\n", False),
            )
        ]
        fields = {**texts, "query": texts["query"][0], "group_size": row.group_size, "in_batch": row.in_batch}
        return View(
            segments,
            {"input_ids": parts["query"][0], "trained": texts["query"] + texts["positives"], **fields},
        )

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        return np.bincount(Shard(self.store, source.tables["index"][0]).column("length"))

    def token_counts(self, source: SourceEntry) -> tuple[int, int]:
        """Each distinct passage counts once. All tokens reach the loss."""
        tokens, keys = 0, set[int]()
        for row in rows.read_rows(self.store, source.train):
            tokens += sum(map(len, row.input_ids[: 1 if row.crop else None]))
            frame = row.passage_frame.key
            keys.update(key ^ frame for key in (*row.positives, *row.negatives))
        tokens += Passages(self.store, source.tables).total("length", np.array(list(keys), np.uint64))
        return tokens, tokens


def _frames(options: RetrievalOptions, own: dict[str, Any], prompt: str | None) -> tuple[Frame, Frame]:
    """A row's `prompt` comes first, then the job's instruction, and then the model's own."""
    query = options.query_instruction if prompt is None else prompt
    passage = options.passage_instruction
    return (
        Frame(own["query"]) if query is None else frame_of(query, options.query_format),
        Frame(own["passage"]) if passage is None else frame_of(passage, options.passage_format),
    )
