"""The `qrels` stage: joins a collection's judgments to its queries and documents.

Its records are the queries, and every row that it leaves out, so that each appears in the account.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import JobError
from headrace.plugin import Notes, Piece
from headrace.plugins.retrieval.collection import JOINED, Fault
from headrace.plugins.retrieval.join import RepeatedId, join, texts_at
from headrace.plugins.retrieval.records import Group
from headrace.plugins.retrieval.settings import RetrievalOptions
from headrace.plugins.retrieval.tables import SCHEMA, Tabulate
from headrace.plugins.sources import splits
from headrace.shards.parts import Listing, Part, bundle_pieces
from headrace.shards.shard import Shard, put_table
from headrace.steps.stage import StageOutput, Workspace, run_cached, run_step

_HOLDOUT = "holdout"
_DOCUMENT = ["id", "text", "key"]

Place = tuple[int, int, int]
"""(part, piece, line)"""


def qrels(workspace: Workspace, listing: Listing) -> Listing:
    source = workspace.job.sources[listing.source]
    options = RetrievalOptions.model_validate(source.options)
    present = [mark.partition(":")[2] for mark in listing.marks if mark.startswith("qrels:")]
    sides = _sides(source.name, present, options.eval_split, scored_only=source.role == "eval")
    tables = run_step(workspace, Tabulate(), listing)
    settings = "qrels", sides, options.min_grade, [part.origins for part in tables.parts]
    return run_cached(
        workspace, tables, settings, lambda: _Join(workspace, tables, sides, options.min_grade).run()
    )


def _sides(name: str, present: list[str], wanted: str | None, *, scored_only: bool) -> dict[str, Any]:
    """For each split of the qrels that is used, its side, or None where `holdout` decides."""
    scored = wanted or next((split for split in ("dev", "test") if split in present), _HOLDOUT)
    if scored == _HOLDOUT:
        if "train" not in present:
            raise JobError(f"{name} has no train qrels. Set `eval_split` to one of: {', '.join(present)}.")
        return {"train": None}
    if scored not in present:
        raise splits.missing(name, scored, [*present, _HOLDOUT])
    return ({} if scored_only else {"train": "train"}) | {scored: "held_out"}


class _Join:
    def __init__(self, workspace: Workspace, listing: Listing, sides: dict[str, Any], min_grade: int) -> None:
        self._store, self._parts, self._sides, self._min_grade = (
            workspace.store,
            listing.parts,
            sides,
            min_grade,
        )
        self._tables = [Shard(self._store, part.data).table for part in listing.parts]
        self._notes = Notes()
        self._found: dict[Place, list[Group | Fault]] = defaultdict(list)

    def run(self) -> StageOutput:
        for place, reason, detail in self._rows(self._with_role("fault")):
            self._found[place].append(Fault(reason, detail, True))
        # Stored first, the documents are mapped from disk and not held in memory.
        documents = (t.filter(pc.equal(t["role"], "corpus")).select(_DOCUMENT) for t in self._tables)
        stored = [put_table(self._store, table) for table in documents if len(table)]
        empty = SCHEMA.empty_table().select(_DOCUMENT)
        corpus = pa.concat_tables([empty, *(Shard(self._store, name).table for name in stored)])
        queries = self._queries()
        used = set()
        for split, groups in self._groups(corpus, queries).items():
            for name, group in groups.items():
                used.add(name)
                self._found[queries[name][0]].append(self._checked(group, split))
        for name, (place, _) in queries.items():
            if name not in used:
                self._found[place].append(
                    Fault("query without judgments in a used split", f"id {name}", False)
                )

        pieces: dict[tuple[int, int], list[tuple[int, Group | Fault]]] = defaultdict(list)
        for (part, piece, line), found in sorted(self._found.items(), key=lambda pair: pair[0]):
            pieces[part, piece] += [(line, each) for each in found]
        encoded = (
            (self._parts[part].origins[piece], Piece(JOINED, msgspec.msgpack.encode(rows)))
            for (part, piece), rows in pieces.items()
        )
        parts = [Part(origins, self._store.put_value(held)) for origins, held in bundle_pieces(encoded)]
        self._notes["documents in the corpus"] = len(corpus)
        return StageOutput(parts=parts, notes=dict(self._notes), tables={"corpus": stored})

    def _queries(self) -> dict[str, tuple[Place, str]]:
        queries: dict[str, tuple[Place, str]] = {}
        for place, name, text in self._rows(self._with_role("queries")):
            first, first_text = queries.setdefault(name, (place, text))
            if first_text != text:
                raise JobError(
                    f"{self._origin(place)}: the query id '{name}' is already used at {self._origin(first)}."
                )
            if first != place:
                self._found[place].append(Fault("duplicate", f"same as {self._origin(first)}", False))
        return queries

    def _groups(self, corpus: pa.Table, queries: dict[str, tuple[Place, str]]) -> dict[str, dict[str, Group]]:
        judgments = self._with_role(*(f"qrels:{split}" for split in self._sides))
        try:
            rows = join(judgments["text"].cast(pa.string()), corpus["id"], self._store.scratch)
        except RepeatedId as repeated:
            (first, name, _), (second, _, _) = self._rows(self._with_role("corpus").take(list(repeated.rows)))
            raise JobError(
                f"{self._origin(second)}: the document id '{name}' is already used at {self._origin(first)}."
            ) from None
        texts = texts_at(corpus["text"], rows)

        groups: dict[str, dict[str, Group]] = {split: {} for split in self._sides}
        columns = self._rows(judgments), judgments["role"].to_pylist(), judgments["grade"].to_pylist(), texts
        for (place, query, document), role, grade, text in zip(*columns, strict=True):
            split = role.partition(":")[2]
            if query not in queries:
                self._found[place].append(Fault("judgment of a missing query", f"id {query}", False))
                continue
            group = groups[split].setdefault(
                query, Group(queries[query][1], [], id=query, side=self._sides[split])
            )
            if document in group.judgments:
                same = group.judgments[document] == grade
                reason = "repeated judgment" if same else "judgment contradicts an earlier one"
                self._found[place].append(Fault(reason, f"query {query}, document {document}", not same))
                continue
            group.judgments[document] = grade
            if text is None:
                effect = "it is not trained on, and in scoring it counts as not retrieved"
                self._found[place].append(
                    Fault("judgment of a missing document", f"id {document}; {effect}", False)
                )
            elif text:
                (group.positives if grade >= self._min_grade else group.negatives).append(text)
                self._notes[f"{split} judgments joined"] += 1
            else:
                self._notes["judgments of empty documents, not trained on"] += 1
        return groups

    def _checked(self, group: Group, split: str) -> Group | Fault:
        if not group.query:
            return Fault("empty query", f"id {group.id}", True)
        if not group.positives and group.side != "held_out":
            return Fault("query without a relevant document", f"id {group.id}, in {split}", False)
        if not group.positives:
            self._notes["scored queries without a relevant document, which score 0"] += 1
        return group

    def _with_role(self, *roles: str) -> pa.Table:
        chosen = (t.filter(pc.is_in(t["role"], pa.array(roles))) for t in self._tables)
        return pa.concat_tables(
            t.append_column("part", pa.array(np.full(len(t), n))) for n, t in enumerate(chosen)
        )

    def _rows(self, table: pa.Table) -> Iterator[tuple[Place, str, str]]:
        part, piece, line, name, text = (
            table[c].to_pylist() for c in ("part", "piece", "line", "id", "text")
        )
        return zip(zip(part, piece, line, strict=True), name, text, strict=True)

    def _origin(self, place: Place) -> str:
        return self._parts[place[0]].origins[place[1]].at(place[2])
