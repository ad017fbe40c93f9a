"""The `passages` stage, which tokenizes each distinct passage once, and the reader of what it stores.

Groups name a passage by its key. A sorted index leads from keys to rows, so no shard changes as others grow.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.plugins.retrieval.records import Frame, text_key
from headrace.plugins.retrieval.source_data import Contents
from headrace.plugins.retrieval.tokenizer import Text, Tokenizer
from headrace.shards.parts import PART_BYTES, Listing, Part
from headrace.shards.shard import Shard, from_numpy, put_table, to_narrowest_dtype, token_column
from headrace.steps.stage import (
    TOKENIZER_MISMATCH,
    PartContext,
    StageOutput,
    Tokenize,
    Workspace,
    run_cached,
    run_with_fallback,
)
from headrace.store import Store

Entry = tuple[int, Frame, str]


def passages(workspace: Workspace, listing: Listing) -> Listing:
    contents = Contents(workspace, listing)
    recipe = workspace.recipes[contents.source.kind]
    needed = {key: recipe[key] for key in ("vocabulary", "fast", "lower_case", "seq_len")}
    step = _TokenizePassages(workspace.job.kinds[contents.source.kind], needed, {})
    return run_cached(workspace, listing, ("passages", needed), lambda: _store(workspace, contents, step))


@dataclass(frozen=True)
class _TokenizePassages(Tokenize):
    name = "passages"

    def build(self, context: PartContext) -> str:
        entries = context.store.get_value(context.part.data, list[Entry])
        framed = [(frame, text) for _, frame, text in entries]
        encoded, cut = Tokenizer(context.store, self.recipe).framed(
            framed, self.recipe["seq_len"], exact=self.exact
        )
        context.notes[TOKENIZER_MISMATCH] += encoded.suspect
        columns = {
            "key": from_numpy(np.array([key for key, _, _ in entries], np.uint64)),
            "text": pa.array([text for _, text in framed], pa.large_string()),
            "input_ids": token_column(to_narrowest_dtype(encoded.ids), encoded.offsets),
            "length": from_numpy(np.diff(encoded.offsets).astype(np.uint32)),
            "truncated": from_numpy(cut.astype(np.uint8)),
        }
        return put_table(context.store, pa.table(columns))


def _store(workspace: Workspace, contents: Contents, step: _TokenizePassages) -> StageOutput:
    store = contents.store
    chunks = [Part([], store.put_value(chunk)) for chunk in _chunks(_entries(contents))]
    names = [
        part.data for part in run_with_fallback(workspace, step, contents.listing.with_parts(chunks)).parts
    ]
    shards = [Shard(store, name) for name in names]
    columns = {
        name: np.concatenate([np.empty(0, kind), *(shard.column(name) for shard in shards)])
        for name, kind in (("key", np.uint64), ("length", np.uint32), ("truncated", np.uint8))
    }
    columns["chunk"] = np.repeat(np.arange(len(shards), dtype=np.uint32), [len(shard) for shard in shards])
    columns["row"] = np.array([row for shard in shards for row in range(len(shard))], np.uint32)
    order = np.argsort(columns["key"])
    index = pa.table({name: from_numpy(values[order]) for name, values in columns.items()})

    pairs = sorted((text_key(query), key) for query, keys in contents.positives.items() for key in keys)
    known = np.array(pairs, np.uint64).reshape(-1, 2)
    positives = pa.table({"query": from_numpy(known[:, 0]), "passage": from_numpy(known[:, 1])})
    notes = {
        "distinct passages": len(order),
        "passages truncated to seq_len": int(columns["truncated"].sum()),
    }
    tables = {
        "passages": names,
        "index": [put_table(store, index)],
        "positives": [put_table(store, positives)],
    }
    return StageOutput(notes=notes, tables=tables)


def _entries(contents: Contents) -> Iterator[Entry]:
    """Each passage once for each instruction that it is used with. A collection has one for all."""
    frames = dict.fromkeys(sample.passage_frame for sample in contents.samples) if contents.corpus else {}
    for frame in frames:
        frame_key = frame.key
        yield from ((key ^ frame_key, frame, text) for key, text in contents.corpus.in_order())
    seen: set[int] = set()
    for sample in contents.samples:
        frame = sample.passage_frame
        for key in (*map(text_key, (*sample.group.positives, *sample.group.negatives)), *sample.mined):
            if key ^ frame.key not in seen:
                seen.add(key ^ frame.key)
                if key not in contents.corpus:
                    yield key ^ frame.key, frame, contents.passages[key]


def _chunks(entries: Iterator[Entry]) -> Iterator[list[Entry]]:
    """A passage's key decides whether a chunk ends with it, so a new passage changes one chunk."""
    chunk: list[Entry] = []
    for entry in entries:
        chunk.append(entry)
        if entry[0] % PART_BYTES < len(entry[2]):
            yield chunk
            chunk = []
    if chunk:
        yield chunk


class Passages:
    """One source's stored passages. Chunks open on first use."""

    def __init__(self, store: Store, tables: Mapping[str, list[str]]) -> None:
        self._store, self._tables = store, tables
        self._index = Shard(store, tables["index"][0])
        self._keys, self._chunk_of, self._row_of = map(self._index.column, ("key", "chunk", "row"))
        self._chunks: dict[int, Shard] = {}

    def get(self, keys: Sequence[int] | NDArray[np.uint64], frame: Frame) -> list[Text]:
        places = self._places(np.array(keys, np.uint64) ^ np.uint64(frame.key))
        texts = []
        for number, row in zip(self._chunk_of[places].tolist(), self._row_of[places].tolist(), strict=True):
            if number not in self._chunks:
                self._chunks[number] = Shard(self._store, self._tables["passages"][number])
            chunk = self._chunks[number]
            texts.append(Text(chunk.tokens("input_ids", row), frame.before, chunk.value("text", row)))
        return texts

    def total(self, column: str, framed_keys: NDArray[np.uint64]) -> int:
        """The sum of `length` or `truncated` over some passages."""
        return int(self._index.column(column)[self._places(framed_keys)].sum())

    def positives_of(self, query: int) -> NDArray[np.uint64]:
        queries, keys = self._positives
        key = np.uint64(query)
        return keys[np.searchsorted(queries, key) : np.searchsorted(queries, key, side="right")]

    @cached_property
    def _positives(self) -> tuple[NDArray[Any], NDArray[Any]]:
        table = Shard(self._store, self._tables["positives"][0])
        return table.column("query"), table.column("passage")

    def _places(self, framed_keys: NDArray[np.uint64]) -> NDArray[np.intp]:
        places = np.searchsorted(self._keys, framed_keys)
        assert np.array_equal(self._keys[places], framed_keys), "a group names a passage that is not stored"
        return places
