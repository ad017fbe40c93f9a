"""The `retrieval` kind, which connects this package's modules to the engine."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from headrace.plans.batch import Collator
from headrace.plugin import Drop, Guess, Invalid, Kind, Notes, Peek, Tokenized, View
from headrace.plugins.documents.blocks import parse_outline
from headrace.plugins.documents.source import DOCUMENTS_MARK, Documents
from headrace.plugins.fields import RawRecord, check_fields_present, read_group
from headrace.plugins.guessing import describe_unused_keys, guess_fields, guess_split_by, try_parse
from headrace.plugins.language.documents import Document
from headrace.plugins.retrieval import layouts, rows
from headrace.plugins.retrieval.batching import assign_buckets
from headrace.plugins.retrieval.clustering import cluster_pairs
from headrace.plugins.retrieval.collection import COLLECTION_MARK
from headrace.plugins.retrieval.documents.pairs import make_pairs
from headrace.plugins.retrieval.documents.stage import link_documents
from headrace.plugins.retrieval.mining import mine_negatives
from headrace.plugins.retrieval.passage_index import PassageIndex
from headrace.plugins.retrieval.passages import tokenize_passages
from headrace.plugins.retrieval.qrels import join_qrels
from headrace.plugins.retrieval.recipe import choose_frames, resolve_inputs
from headrace.plugins.retrieval.records import PAIR_ORIGINS, Group, Page, Question, Record, Sample
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.settings import (
    RetrievalOptions,
    RetrievalSettings,
)
from headrace.plugins.retrieval.teacher import add_teacher_scores
from headrace.plugins.retrieval.tokenizer import Tokenizer
from headrace.shards import Shard
from headrace.shards.accounting import ONLY_SEARCHED, WITHOUT_KEYS
from headrace.shards.parts import Listing
from headrace.steps.stage import HasStages, Job, JointStage, Stage, Workspace

if TYPE_CHECKING:
    from headrace.manifest import Manifest, SourceEntry, Split
    from headrace.plans.plan import Row
    from headrace.plugin.job_info import JobInfo
    from headrace.plugins.retrieval.benchmark import Benchmark, Hits
    from headrace.shards.accounting import Account
    from headrace.store import Store


# What `headrace init` suggests: a model, and the keys that may hold a query and its passage.
_QUERIES_PER_STEP = 32  # the other queries of a step supply negatives
_WORDS_IN_SPLIT_KEY = 60  # more than a letterhead has
_DOCUMENTS_LR = 1e-4
_DOCUMENTS_UPDATE_SHARE = 0.4
SMALL_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_QUERY_KEYS = ("query", "question", "anchor", "title")
_PASSAGE_KEYS = ("passage", "context", "document", "answer")


class Retrieval(HasStages, Kind[Record, Sample]):
    """Trains a text embedder on queries with passages, or on a collection with relevance judgments.

    A record is a `Group`, a `Page` that gives many, a `Question` that points to a page, or a `Document` for
    the `crop` augmenter. Each group gives one sample, which takes one row of a batch, so `rows_per_step`
    counts queries. Groups with the same query are in the same split, unless a collection's qrels say
    otherwise, and so are those of one page. Batches are `collate.RetrievalBatch`.
    """

    Settings = RetrievalSettings
    Options = RetrievalOptions
    record_type = Record
    sample_type = Sample
    objective = "contrastive"
    batch_keys = frozenset({"texts"})
    source = "collection"
    unit = "passages"

    @classmethod
    def resolve(cls, job: JobInfo, settings: RetrievalSettings, store: Store) -> dict[str, Any]:
        """Return the recipe: the tokenizer, the length limits, the prompts and the embedder's settings.

        `prompts` are the base model's, for sources that set no instruction. `saved_prompts` are the frames
        for the trained model, under the names that sentence-transformers uses.
        """
        recipe = resolve_inputs(job, settings, store)
        # The saved model gets the instructions of the first source with `role: eval`, or else of the first.
        source = min(job.sources, key=lambda source: source.role != "eval")
        query, passage = choose_frames(
            RetrievalOptions.model_validate(source.options), recipe["prompts"], None
        )
        return {
            **recipe,
            **settings.model_dump(include={"pooling", "normalize"}),
            "saved_prompts": {
                "query": [query.before, query.after],
                "document": [passage.before, passage.after],
            },
            "bucketed": settings.batching != "mixed",
        }

    @property
    def capacity(self) -> int:
        """One, because groups are never packed: each has a `length` of 1, and takes a row to itself."""
        return 1

    @property
    def bucketed(self) -> bool:
        return bool(self.recipe["bucketed"])

    @classmethod
    def stages(cls, settings: RetrievalSettings, options: RetrievalOptions, listing: Listing) -> list[Stage]:
        """Return the source's stages. `teach` comes after `mine`, so that it scores mined negatives too."""
        stages = [Stage("qrels", "qrels", join_qrels)] * (COLLECTION_MARK in listing.marks)
        if options.mine:
            stages.append(Stage("mine", "tokenize", mine_negatives))
        if options.teacher:
            stages.append(Stage("teach", "tokenize", add_teacher_scores))
        return [*stages, *cls.own_stages(settings), Stage("passages", "tokenize", tokenize_passages)]

    @classmethod
    def own_stages(cls, settings: Any) -> list[Stage]:
        """Return the stages that an embedder needs and a reranker does not."""
        clustering = [Stage("cluster", "tokenize", cluster_pairs)] * (settings.batching == "clustered")
        return [*clustering, Stage("batches", "tokenize", assign_buckets)]

    @classmethod
    def joint_stage(cls, job: Job) -> JointStage | None:
        has_documents = any(issubclass(source.reader.plugin, Documents) for source in job.sources)
        return JointStage("documents", link_documents) if has_documents else None

    @classmethod
    def parse(cls, raw: object, options: RetrievalOptions, notes: Notes) -> Record:
        if isinstance(raw, Group):  # the `qrels` stage has built it
            notes[WITHOUT_KEYS] += bool(options.fields)
            return raw
        if outline := parse_outline(raw):
            notes[WITHOUT_KEYS] += bool(options.fields)
            return Page(outline.unit, outline.blocks)
        with RawRecord(raw, options.fields, notes) as record:
            return layouts.parse_record(record, options.min_score, notes)

    @classmethod
    def named_group(cls, raw: object, options: RetrievalOptions, notes: Notes) -> bytes | None:
        return read_group(raw, options.fields, notes)

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Recognise collections and groups. Offer `fields` for likely pairs, and `crop` for plain text."""
        if DOCUMENTS_MARK in peek.marks:
            return Guess(
                3,
                SMALL_EMBEDDER,
                {"use": "documents"},
                {"train": {"update_share": _DOCUMENTS_UPDATE_SHARE, "whiten": True}},
                remark="its pairs are made without labels, so `update_share` keeps weights near the base.",
                lr=_DOCUMENTS_LR,
                samples_per_step=_QUERIES_PER_STEP // 2,  # `init` doubles it for a few thousand pairs
                epochs=1,
            )
        records = [record for record in try_parse(cls, peek) if not isinstance(record, Question)]
        if COLLECTION_MARK in peek.marks or any(isinstance(record, Group) for record in records):
            return Guess(3, SMALL_EMBEDDER, cuts=True, samples_per_step=_QUERIES_PER_STEP)
        fields = guess_fields(peek, query=_QUERY_KEYS, pos=_PASSAGE_KEYS)
        if fields and try_parse(cls, peek, fields=fields):
            guess = Guess(
                0, SMALL_EMBEDDER, {"fields": fields}, cuts=True, samples_per_step=_QUERIES_PER_STEP
            )
            return replace(guess, remark=describe_unused_keys(peek, fields))
        return Guess(0, SMALL_EMBEDDER, guess_split_by(peek), {"augment": ["crop"]}) if records else None

    @classmethod
    def identity(cls, record: Record) -> bytes:
        """A page is the same in any format, and wherever its lines break."""
        if isinstance(record, Page):
            return " ".join(word for block in record.blocks for word in block.text.split()).encode()
        return super().identity(record)

    @classmethod
    def split_key(cls, record: Record) -> bytes | None:
        """A page goes by its start, so that an edit further down does not move it to the other split."""
        if isinstance(record, Page):
            return b" ".join(cls.identity(record).split(None, _WORDS_IN_SPLIT_KEY)[:_WORDS_IN_SPLIT_KEY])
        return None if isinstance(record, Document) else record.query.encode()

    @classmethod
    def side(cls, record: Record) -> Split | None:
        return record.split if isinstance(record, Group) else None

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        check_fields_present(options.fields, account)

    def convert(self, record: Record, notes: Notes) -> list[Sample]:
        """Return a sample for each of a record's groups."""
        if isinstance(record, Document):
            advice = "give files of prose `use: documents`, or add `augment: [crop]` to make pairs from texts"
            raise Invalid("text without a query", advice)
        if isinstance(record, Question):
            advice = "name its passage with `fields: {pos: KEY}`, or add a source with `use: documents`"
            raise Invalid("no positive", f"it has only a `document` or an `answer`; {advice}")
        if isinstance(record, Group):
            notes["negatives that are also positives, not used"] += len(
                set(record.negatives) & set(record.positives)
            )
            return [self.to_sample(record, notes)]
        if groups := make_pairs(record.passages, self.options.pairs, notes):
            return [self.to_sample(group, notes) for group in groups]
        raise Drop(ONLY_SEARCHED, "`pairs` makes no training pair from it")

    def to_sample(self, group: Group, notes: Notes) -> Sample:
        """Give a group its instructions. In symmetric similarity tasks, passages take the query's."""
        notes["negative answers without an answer, not used"] += (
            0 if group.answer else len(group.negative_answers)
        )
        query, passage = choose_frames(self.options, self.recipe["prompts"], group.prompt)
        is_symmetric = group.data_type in ("symmetric_sts", "symmetric_clustering")
        return Sample(group, query, query if is_symmetric else passage)

    def tokenize(self, samples: list[Sample], notes: Notes, *, exact: bool) -> Tokenized:
        return rows.tokenize(self.store, self.recipe, self.options, samples, notes, exact)

    def collator(self, manifest: Manifest) -> Collator:
        from headrace.plugins.retrieval.collate import collate  # pool workers must not import torch

        return partial(collate, sampler=GroupSampler(self.store, self.recipe, manifest.sources))

    def show(self, source: SourceEntry, sample: Row) -> View:
        """Show a group with all its passages, or a document to crop as one example pair of spans."""
        row = rows.read_row(*sample.samples[0])
        sampler = GroupSampler(self.store, self.recipe, [source])
        decode = Tokenizer(self.store, self.recipe).encoder.decode
        if row.crop:
            spans = [text.ids.tolist() for text in sampler.load_texts(sampler.sample(row, 0, 0), 0)]
            ids_by_role = {"query": spans[:1], "positives": spans[1:], "negatives": [], "answers": []}
        else:
            (passages,) = sampler.passages
            ids_by_role = {
                "query": row.input_ids[:1],
                "positives": [text.ids.tolist() for text in passages.get(row.positives, row.passage_frame)],
                "negatives": [text.ids.tolist() for text in passages.get(row.negatives, row.passage_frame)],
                "answers": row.input_ids[1:],
            }
        texts = {role: [decode(ids) for ids in sequences] for role, sequences in ids_by_role.items()}
        made_from = row.query_id if row.query_id in PAIR_ORIGINS and not row.judged else None
        segments = [(f"({made_from}) ", False)] if made_from else []
        for role, role_texts in texts.items():
            is_trained = role in ("query", "positives")
            for text in role_texts:
                segments += [(f"{role.removesuffix('s')}: ", False), (text, is_trained), ("\n", False)]
        fields = {
            "input_ids": ids_by_role["query"][0],
            "trained": texts["query"] + texts["positives"],
            **texts,
            "query": texts["query"][0],
            "group_size": row.group_size,
            "in_batch": row.in_batch,
            **({"query_origin": made_from} if made_from else {}),
            **({"relevant": row.judged} if row.judged else {}),
        }
        return View(segments, fields)

    @classmethod
    def search(cls, workspace: Workspace, learner: Any, asked: Benchmark, top_k: int, weights: str) -> Hits:
        """Return what a model finds for a question that was not among the prepared data."""
        return cast("Hits", learner.search(asked, top_k, weights).hits[0])

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        """Return a histogram of the lengths of a source's distinct passages, which `seq_len` limits."""
        return np.bincount(Shard(self.store, source.tables["index"][0]).column("length"))

    def token_counts(self, source: SourceEntry) -> tuple[int, int]:
        """Count the training split's tokens, with each distinct passage once. All of them are trained."""
        tokens = 0
        framed_keys: set[int] = set()
        for row in rows.read_rows(self.store, source.train):
            tokens += len(row.input_ids[0]) if row.crop else sum(map(len, row.input_ids))
            frame_key = row.passage_frame.key
            framed_keys.update(key ^ frame_key for key in (*row.positives, *row.negatives))
        passages = PassageIndex(self.store, source.tables)
        tokens += passages.sum_column("length", np.array(list(framed_keys), np.uint64))
        return tokens, tokens
