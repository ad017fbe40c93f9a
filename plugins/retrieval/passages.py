"""The `passages` stage: tokenizes each distinct passage of a source once.

A shard names a passage by its key and not by its position, so no shard changes when passages are added. The
stage gives the source three tables, which `PassageIndex` reads:

- `passages`, in chunks: each passage's framed key (see `Frame.key`), text and token ids.
- `index`: the framed keys in sorted order, each with its chunk, row, length and whether it was truncated.
- `positives`: the sorted pairs of a query's key and the key of one of its known positives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from headrace.plugins.retrieval.records import Frame, text_key
from headrace.plugins.retrieval.source_data import SourceData
from headrace.plugins.retrieval.tokenizer import Tokenizer, select_tokenizer_keys
from headrace.shards.parts import PART_BYTES, Listing, Part
from headrace.shards.shard import Shard, build_list_column, from_numpy, put_table, to_narrowest_dtype
from headrace.steps.stage import (
    TOKENIZER_MISMATCH,
    PartContext,
    StageOutput,
    Tokenize,
    Workspace,
    run_cached,
    run_with_fallback,
)

_Passage = tuple[int, Frame, str]
"""A passage's framed key, its frame and its text, as a chunk stores them before it is tokenized."""


def tokenize_passages(workspace: Workspace, listing: Listing) -> Listing:
    """Run the `passages` stage on one source, or reuse its cached result."""
    data = SourceData(workspace, listing)
    recipe = workspace.recipes[data.source.kind]
    tokenizer_recipe = select_tokenizer_keys(recipe)
    step = _TokenizePassages(workspace.job.kinds[data.source.kind], tokenizer_recipe, {})
    cache_key = "passages", tokenizer_recipe
    return run_cached(workspace, listing, cache_key, lambda: _build_tables(workspace, data, step))


@dataclass(frozen=True)
class _TokenizePassages(Tokenize):
    """The cached step that turns one chunk of passages into a table, in a pool worker."""

    name = "passages"

    def build(self, context: PartContext) -> str:
        passages = context.store.get_value(context.part.data, list[_Passage])
        texts = [(frame, text) for _, frame, text in passages]
        tokenizer = Tokenizer(context.store, self.recipe)
        encoded, is_truncated = tokenizer.encode(texts, self.recipe["seq_len"], exact=self.exact)
        context.notes[TOKENIZER_MISMATCH] += encoded.has_mismatch
        columns = {
            "key": from_numpy(np.array([key for key, _, _ in passages], np.uint64)),
            "text": pa.array([text for _, text in texts], pa.large_string()),
            "input_ids": build_list_column(to_narrowest_dtype(encoded.ids), encoded.offsets),
            "length": from_numpy(np.diff(encoded.offsets).astype(np.uint32)),
            "truncated": from_numpy(is_truncated.astype(np.uint8)),
        }
        return put_table(context.store, pa.table(columns))


def _build_tables(workspace: Workspace, data: SourceData, step: _TokenizePassages) -> StageOutput:
    """Tokenize the source's passages, and store the three tables."""
    store = data.store
    chunks = [Part([], store.put_value(chunk)) for chunk in _split_chunks(_list_passages(data))]
    digests = [
        part.data for part in run_with_fallback(workspace, step, data.listing.with_parts(chunks)).parts
    ]
    shards = [Shard(store, digest) for digest in digests]
    columns = {
        name: np.concatenate([np.empty(0, dtype), *(shard.column(name) for shard in shards)])
        for name, dtype in (("key", np.uint64), ("length", np.uint32), ("truncated", np.uint8))
    }
    columns["chunk"] = np.repeat(np.arange(len(shards), dtype=np.uint32), [len(shard) for shard in shards])
    columns["row"] = np.array([row for shard in shards for row in range(len(shard))], np.uint32)
    order = np.argsort(columns["key"])
    index = pa.table({name: from_numpy(values[order]) for name, values in columns.items()})

    pairs = sorted((text_key(query), key) for query, keys in data.known_positives.items() for key in keys)
    pair_keys = np.array(pairs, np.uint64).reshape(-1, 2)
    positives = pa.table({"query": from_numpy(pair_keys[:, 0]), "passage": from_numpy(pair_keys[:, 1])})
    notes = {
        "distinct passages": len(order),
        "passages truncated to seq_len": int(columns["truncated"].sum()),
    }
    tables = {
        "passages": digests,
        "index": [put_table(store, index)],
        "positives": [put_table(store, positives)],
    }
    return StageOutput(notes=notes, tables=tables)


def _list_passages(data: SourceData) -> Iterator[_Passage]:
    """Yield each passage once for each frame that it is used in.

    A collection's whole corpus comes first, since evaluation searches it. All its samples have one frame.
    """
    if data.corpus:
        for frame in dict.fromkeys(sample.passage_frame for sample in data.samples):
            frame_key = frame.key
            yield from ((key ^ frame_key, frame, text) for key, text in data.corpus.scan())
    seen: set[int] = set()
    for sample in data.samples:
        frame = sample.passage_frame
        frame_key = frame.key
        for key in (*map(text_key, (*sample.group.positives, *sample.group.negatives)), *sample.mined):
            framed_key = key ^ frame_key
            if framed_key not in seen:
                seen.add(framed_key)
                if key not in data.corpus:
                    yield framed_key, frame, data.passages[key]


def _split_chunks(passages: Iterator[_Passage]) -> Iterator[list[_Passage]]:
    """Split passages by content-defined chunking, into chunks of `PART_BYTES` characters on average.

    A passage's key and length alone decide whether a chunk ends with it. So a new passage changes only the
    chunk that it falls in, and the other chunks stay cached.
    """
    chunk: list[_Passage] = []
    for passage in passages:
        chunk.append(passage)
        key, _, text = passage
        if key % PART_BYTES < len(text):
            yield chunk
            chunk = []
    if chunk:
        yield chunk
