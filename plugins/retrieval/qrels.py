"""The `qrels` stage: joins a collection's relevance judgments to its queries and documents.

The stage replaces the source's parts. The new records are one `Group` for each query and split, and a
`DroppedRow` for every row that was left out, so that the source's account has them all. The documents are
not records: they go into the source's `corpus` tables.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from headrace.errors import JobError
from headrace.manifest import Split
from headrace.plugin import Notes, Piece
from headrace.plugins.retrieval.collection import JOINED_FORMAT, UNCLEAR_SPLIT, DroppedRow
from headrace.plugins.retrieval.join import DuplicateIdError, join, take_texts
from headrace.plugins.retrieval.records import Group
from headrace.plugins.retrieval.settings import RetrievalOptions
from headrace.plugins.retrieval.tables import INVALID_ROLE, SCHEMA, ReadTable
from headrace.plugins.sources import splits
from headrace.shards.parts import Listing, Part, bundle_pieces
from headrace.shards.shard import Shard, put_table
from headrace.steps.stage import StageOutput, Workspace, run_cached, run_step
from headrace.strings.escape import one_line_yaml

_HOLDOUT = "holdout"
_CORPUS_COLUMNS = ["id", "text", "key"]

_Location = tuple[int, int, int]
"""Where a row is in the source: its part, its piece within the part, and its line within the piece."""

_SplitMap = dict[str, Split | None]
"""For each split of the qrels that is used, the job's split that it goes to, or None if `holdout` decides."""


class _Query(NamedTuple):
    location: _Location
    text: str


def join_qrels(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `qrels` stage on one collection. The table of each part and the join are cached separately."""
    source = workspace.job.sources[listing.source]
    options = RetrievalOptions.model_validate(source.options)
    available = [mark.partition(":")[2] for mark in listing.marks if mark.startswith("qrels:")]
    split_map = _choose_splits(source.name, available, options.eval_split, is_eval_only=source.role == "eval")
    tables = run_step(workspace, ReadTable(), listing)
    notes = sum((Notes(part.notes) for part in tables.parts), Notes(tables.notes))
    cache_key = "qrels", split_map, options.min_grade, [part.origins for part in tables.parts]
    return run_cached(
        workspace,
        structs.replace(tables, notes=dict(notes)),
        cache_key,
        lambda: _QrelsJoin(workspace, tables, split_map, options.min_grade).run(),
    )


def _choose_splits(
    source_name: str, available: list[str], eval_split: str | None, *, is_eval_only: bool
) -> _SplitMap:
    """Choose the qrels to train and evaluate on. `eval_split` defaults to dev, test, eval or `holdout`."""
    if unclear := [split for split in available if split.startswith(UNCLEAR_SPLIT)]:
        if is_eval_only and available == unclear and not eval_split:
            return dict.fromkeys(unclear, None)  # all of the source is held out
        file = unclear[0].removeprefix(UNCLEAR_SPLIT)
        raise JobError(
            f"{source_name}: the name of {file} does not say whether it is training or test data. Give the "
            f"source `qrels: {one_line_yaml({'test': file})}` to score on it, or `train` in place of `test` "
            "to train on it. List every qrels file there."
        )
    eval_split = eval_split or next(
        (split for split in ("dev", "test", "eval") if split in available), _HOLDOUT
    )
    if eval_split == _HOLDOUT:
        if "train" not in available:
            raise JobError(
                f"{source_name} has no train qrels. Set `eval_split` to one of: {', '.join(available)}."
            )
        return {"train": None}
    if eval_split not in available:
        raise splits.missing_split_error(source_name, eval_split, [*available, _HOLDOUT])
    split_map: _SplitMap = {} if is_eval_only else {"train": "train"}
    split_map[eval_split] = "held_out"
    return split_map


class _QrelsJoin:
    """One join of a collection's tables, which have the columns of `tables.SCHEMA`."""

    def __init__(self, workspace: Workspace, listing: Listing, split_map: _SplitMap, min_grade: int) -> None:
        self._store = workspace.store
        self._parts = listing.parts
        self._split_map = split_map
        self._min_grade = min_grade
        self._tables = [Shard(self._store, part.data).table for part in listing.parts]
        self._notes = Notes()
        self._records: dict[_Location, list[Group | DroppedRow]] = defaultdict(list)

    def run(self) -> StageOutput:
        """Join the tables. A group takes the location of its query, so that reports point to that line."""
        for location, reason, detail in self._read_rows(self._select_roles(INVALID_ROLE)):
            self._drop(location, reason, detail, is_invalid=True)
        corpus_digests, corpus = self._store_corpus()
        queries = self._read_queries()
        judged_ids = set()
        for split, groups in self._build_groups(corpus, queries).items():
            for query_id, group in groups.items():
                judged_ids.add(query_id)
                self._add_group(queries[query_id].location, group, split)
        for query_id, query in queries.items():
            if query_id not in judged_ids:
                self._drop(query.location, "query without judgments in a used split", f"id {query_id}")
        parts = self._store_records()
        self._notes["documents in the corpus"] = len(corpus)
        return StageOutput(parts=parts, notes=dict(self._notes), tables={"corpus": corpus_digests})

    def _store_corpus(self) -> tuple[list[str], pa.Table]:
        """Store each part's documents, and return the digests and one table of all documents.

        The table is read back from the store, so that it is memory-mapped and not held in memory.
        """
        documents = (t.filter(pc.equal(t["role"], "corpus")).select(_CORPUS_COLUMNS) for t in self._tables)
        digests = [put_table(self._store, table) for table in documents if len(table)]
        empty = SCHEMA.empty_table().select(_CORPUS_COLUMNS)
        return digests, pa.concat_tables([empty, *(Shard(self._store, digest).table for digest in digests)])

    def _read_queries(self) -> dict[str, _Query]:
        """Return the queries by id. A repeated id is dropped if its text is the same, and else an error."""
        queries: dict[str, _Query] = {}
        for location, query_id, text in self._read_rows(self._select_roles("queries")):
            first = queries.setdefault(query_id, _Query(location, text))
            if first.text != text:
                raise JobError(
                    f"{self._origin(location)}: the query id '{query_id}' is already used at "
                    f"{self._origin(first.location)}."
                )
            if first.location != location:
                self._drop(location, "duplicate", f"same as {self._origin(first.location)}")
        return queries

    def _build_groups(self, corpus: pa.Table, queries: dict[str, _Query]) -> dict[str, dict[str, Group]]:
        """Return the groups by qrels split and query id.

        A judged document is a positive from `min_grade` up, and a negative below it. One that is missing or
        empty is neither, but stays in `Group.judgments` for evaluation.
        """
        judgments = self._select_roles(*(f"qrels:{split}" for split in self._split_map))
        try:
            rows = join(judgments["text"].cast(pa.string()), corpus["id"], self._store.scratch)
        except DuplicateIdError as error:
            duplicates = self._select_roles("corpus").take(list(error.rows))
            (first, document_id, _), (second, _, _) = self._read_rows(duplicates)
            raise JobError(
                f"{self._origin(second)}: the document id '{document_id}' is already used at "
                f"{self._origin(first)}."
            ) from None
        texts = take_texts(corpus["text"], rows)
        roles = judgments["role"].to_pylist()
        grades = judgments["grade"].to_pylist()

        groups: dict[str, dict[str, Group]] = {split: {} for split in self._split_map}
        for (location, query_id, document_id), role, grade, text in zip(
            self._read_rows(judgments), roles, grades, texts, strict=True
        ):
            split = role.partition(":")[2]
            if query_id not in queries:
                self._drop(location, "judgment of a missing query", f"id {query_id}")
                continue
            group = groups[split].setdefault(
                query_id, Group(queries[query_id].text, [], id=query_id, split=self._split_map[split])
            )
            if document_id in group.judgments:
                detail = f"query {query_id}, document {document_id}"
                if group.judgments[document_id] == grade:
                    self._drop(location, "repeated judgment", detail)
                else:
                    self._drop(location, "judgment contradicts an earlier one", detail, is_invalid=True)
                continue
            group.judgments[document_id] = grade
            if text is None:
                effect = "it is not trained on, and in scoring it counts as not retrieved"
                self._drop(location, "judgment of a missing document", f"id {document_id}; {effect}")
            elif text:
                passages = group.positives if grade >= self._min_grade else group.negatives
                passages.append(text)
                self._notes[f"{split} judgments joined"] += 1
            else:
                self._notes["judgments of empty documents, not trained on"] += 1
        return groups

    def _add_group(self, location: _Location, group: Group, split: str) -> None:
        """Add a group to the records, or drop it. Only a held-out query is kept without a positive."""
        if not group.query:
            self._drop(location, "empty query", f"id {group.id}", is_invalid=True)
        elif not group.positives and group.split != "held_out":
            self._drop(location, "query without a relevant document", f"id {group.id}, in {split}")
        else:
            if not group.positives:
                self._notes["scored queries without a relevant document, which score 0"] += 1
            self._records[location].append(group)

    def _drop(self, location: _Location, reason: str, detail: str, *, is_invalid: bool = False) -> None:
        self._records[location].append(DroppedRow(reason, detail, is_invalid))

    def _store_records(self) -> list[Part]:
        """Store the records as new parts, in source order. Each piece keeps the origin that it had."""
        pieces: dict[tuple[int, int], list[tuple[int, Group | DroppedRow]]] = defaultdict(list)
        for (part, piece, line), records in sorted(self._records.items(), key=lambda item: item[0]):
            pieces[part, piece] += [(line, record) for record in records]
        encoded = (
            (self._parts[part].origins[piece], Piece(JOINED_FORMAT, msgspec.msgpack.encode(rows)))
            for (part, piece), rows in pieces.items()
        )
        return [Part(origins, self._store.put_value(bundle)) for origins, bundle in bundle_pieces(encoded)]

    def _select_roles(self, *roles: str) -> pa.Table:
        """Return the rows of all parts that have one of `roles`, with the added column `part`."""
        tables = (table.filter(pc.is_in(table["role"], pa.array(roles))) for table in self._tables)
        return pa.concat_tables(
            table.append_column("part", pa.array(np.full(len(table), part)))
            for part, table in enumerate(tables)
        )

    def _read_rows(self, table: pa.Table) -> Iterator[tuple[_Location, str, str]]:
        """Iterate over the location, `id` and `text` of the rows that `_select_roles` returned."""
        parts, pieces, lines, ids, texts = (
            table[column].to_pylist() for column in ("part", "piece", "line", "id", "text")
        )
        return zip(zip(parts, pieces, lines, strict=True), ids, texts, strict=True)

    def _origin(self, location: _Location) -> str:
        """Return a location as the file and line that a message shows."""
        part, piece, line = location
        return self._parts[part].origins[piece].at(line)
