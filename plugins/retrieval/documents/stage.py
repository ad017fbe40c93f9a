"""The `documents` stage, which all sources of a job go through together once they are parsed.

1. Each document is cut into passages, in a step that is cached for each file.
2. The passages of all sources form one corpus. Its tables have those of a collection's columns, with the
   document's path as the `id` of each of its passages, and also each passage's `place`.
3. A model writes questions for the passages, if the job asks for that.
4. The questions in the other sources are matched to the documents.
"""

import logging
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import structs

from headrace.errors import JobError
from headrace.plugin import Drop, Notes
from headrace.plugins.documents.source import DOCUMENTS_MARK
from headrace.plugins.retrieval.corpus import PLACE_COLUMN
from headrace.plugins.retrieval.documents.cutting import cut_passages
from headrace.plugins.retrieval.documents.matching import UNMATCHED, DocumentIndex
from headrace.plugins.retrieval.documents.questions import add_questions
from headrace.plugins.retrieval.recipe import choose_frames
from headrace.plugins.retrieval.records import Frame, Group, Page, Question, Record, text_key
from headrace.plugins.retrieval.settings import RetrievalOptions
from headrace.plugins.retrieval.tokenizer import Tokenizer, select_tokenizer_keys
from headrace.plugins.sources.splits import find_shared_folder
from headrace.shards.parts import DropEntry, Item, Listing, RecordIndex
from headrace.shards.shard import Shard, put_table
from headrace.steps.stage import PartContext, StageOutput, Step, Workspace, run_cached, run_step

log = logging.getLogger(__name__)

DEFAULT_PASSAGE_LEN = 160

_MATCHED = "questions matched to documents"
_MAX_ROWS_PER_TABLE = 1 << 14
_MAX_LINES_SHOWN = 5
_SCHEMA = pa.schema(
    {"id": pa.string(), "text": pa.large_string(), "key": pa.uint64(), PLACE_COLUMN: pa.string()}
)


def link_documents(workspace: Workspace, listings: list[Listing]) -> list[Listing]:
    """Run the stage. The documents and the sources with questions all get the whole corpus."""
    folders = [listing for listing in listings if DOCUMENTS_MARK in listing.marks]
    root = _find_root(workspace, folders)
    cut = {each.source: _add_corpus(workspace, _cut(workspace, each), root) for each in folders}
    corpus = [digest for listing in cut.values() for digest in listing.tables["corpus"]]
    unread = {
        place.removeprefix(f"{root}/"): ": ".join(filter(None, (drop.reason, drop.detail)))
        for listing in folders
        for place, drop in _list_drops(workspace, listing)
    }
    _warn(
        "files that give no passage are not searched", [f"{path}: {cause}" for path, cause in unread.items()]
    )
    linked = []
    for listing in listings:
        if listing.source in cut:
            listing = add_questions(
                workspace, structs.replace(cut[listing.source], tables={"corpus": corpus})
            )
        elif "corpus" not in listing.tables:  # a collection has its own
            listing = _match(workspace, listing, corpus, unread)
        linked.append(listing)
    return linked


def _cut(workspace: Workspace, listing: Listing) -> Listing:
    source = workspace.job.sources[listing.source]
    recipe, options = workspace.recipes[source.kind], RetrievalOptions.model_validate(source.options)
    _, frame = choose_frames(options, recipe["prompts"], None)
    # A cross-encoder reads the query and the passage together.
    room = recipe["seq_len"] - recipe.get("query_room", 0)
    if (options.passage_len or 0) > room:
        raise JobError(
            f"passage_len: {options.passage_len} is more than the {room} tokens that `seq_len` leaves."
        )
    limit = options.passage_len or min(DEFAULT_PASSAGE_LEN, room)
    return run_step(workspace, _CutDocuments(select_tokenizer_keys(recipe), limit, frame), listing)


@dataclass(frozen=True)
class _CutDocuments(Step):
    name = "cut"

    recipe: dict[str, Any]
    limit: int
    """The most tokens in a passage, with the special ones and those of `frame`."""
    frame: Frame

    def settings(self) -> object:
        return self.recipe, self.limit, self.frame

    def build(self, context: PartContext) -> str:
        tokenizer = Tokenizer(context.store, self.recipe)

        def count(texts: Any) -> list[int]:
            return list(np.diff(tokenizer.encode_plain(texts, exact=True).offsets).tolist())

        extra = (
            len(tokenizer.prefix) + len(tokenizer.suffix) + sum(count([self.frame.before, self.frame.after]))
        )
        if self.limit - extra < 4:
            raise JobError(
                f"passage_len: {self.limit} tokens leave no room beside the instruction. Raise it."
            )
        items = context.items(Page)
        for item in items:
            passages = cut_passages(item.value.blocks, count, self.limit - extra, context.notes)
            item.value = Page(item.value.unit, [], passages)
            context.notes["passages cut from documents"] += len(passages)
        return context.store.put_value(items)


def _find_root(workspace: Workspace, folders: list[Listing]) -> str:
    """Return the folder that documents' paths start from: the source's, or the one that has them all."""
    files = [origin.file for listing in folders for part in listing.parts for origin in part.origins]
    root = posixpath.normpath(workspace.job.sources[folders[0].source].shown_path)
    return root if all(file.startswith(f"{root}/") for file in files) else find_shared_folder(files)


def _add_corpus(workspace: Workspace, listing: Listing, root: str) -> Listing:
    """Store a source's passages as tables."""
    store, prefix = workspace.store, f"{root}/"
    files = [origin.file for part in listing.parts for origin in part.origins]

    def iter_rows() -> Iterator[dict[str, object]]:
        for part in listing.parts:
            path = part.origins[0].file.removeprefix(prefix)
            for item in store.get_value(part.data, list[Item[Page]]):
                for passage in item.value.passages:
                    text, place = passage.text, f"{item.value.unit} {passage.position}"
                    yield {"id": path, "text": text, "key": text_key(text), PLACE_COLUMN: place}

    def build() -> StageOutput:
        rows = iter_rows()
        chunks = iter(lambda: list(islice(rows, _MAX_ROWS_PER_TABLE)), [])
        return StageOutput(
            tables={"corpus": [put_table(store, pa.Table.from_pylist(c, _SCHEMA)) for c in chunks]}
        )

    return run_cached(workspace, listing, ("corpus", [file.removeprefix(prefix) for file in files]), build)


def _match(workspace: Workspace, listing: Listing, corpus: list[str], unread: dict[str, str]) -> Listing:
    """Match a source's questions, and warn of those that match nothing."""
    source = workspace.job.sources[listing.source]
    folders = [each.shown_path for each in workspace.job.sources]
    listing = run_step(workspace, _MatchQuestions(corpus, unread, folders, source.role == "eval"), listing)
    drops = _list_drops(workspace, listing)
    unmatched = [f"{place}: {drop.detail}" for place, drop in drops if drop.reason == UNMATCHED]
    _warn(f"{source.name}: questions that match no document are left out", unmatched)
    has_questions = any(_MATCHED in part.notes for part in listing.parts)
    return structs.replace(listing, tables={"corpus": corpus}) if has_questions else listing


def _list_drops(workspace: Workspace, listing: Listing) -> Iterator[tuple[str, DropEntry]]:
    for part in (part for part in listing.parts if part.drops):
        index = workspace.store.get_value(part.record_index, RecordIndex)
        for digest in part.drops:
            drops = workspace.store.get_value(digest, list[DropEntry])
            yield from ((index.origin(part.origins, drop.record), drop) for drop in drops)


def _warn(subject: str, lines: list[str]) -> None:
    if lines:
        log.warning(
            "%s (%d):%s", subject, len(lines), "".join(f"\n  {line}" for line in lines[:_MAX_LINES_SHOWN])
        )


@dataclass(frozen=True)
class _MatchQuestions(Step):
    name = "match"

    corpus: list[str]
    unread: dict[str, str]
    folders: list[str]
    is_scored: bool

    def settings(self) -> object:
        return (
            self.corpus,
            self.unread,
            list(map(posixpath.basename, map(posixpath.normpath, self.folders))),
            self.is_scored,
        )

    def build(self, context: PartContext) -> str:
        items = context.items(Record)
        if not (self.is_scored or any(isinstance(item.value, Question) for item in items)):
            return context.part.data
        tables = [Shard(context.store, digest).table for digest in self.corpus]
        ids, texts = (
            [value for table in tables for value in table[name].to_pylist()] for name in ("id", "text")
        )
        index = DocumentIndex(zip(ids, texts, strict=True), self.folders)
        unread, notes = DocumentIndex(self.unread.items(), self.folders), context.notes

        def match(item: Item[Record]) -> list[Group]:
            group = index.match(_to_question(item.value, notes), notes, unread)
            notes[_MATCHED] += 1
            return [group]

        return context.store.put_value(list(context.flat_map(items, match)))


def _to_question(record: Record, notes: Notes) -> Question:
    if isinstance(record, Group):  # its own passages alone would be far too easy a corpus
        notes["negatives not used, since all documents are searched"] += len(record.negatives)
        return Question(record.query, [], record.positives)
    if not isinstance(record, Question):
        raise Drop(UNMATCHED, "It has no query.")
    return record
