"""A source's held-out queries, their judgments, and the passages that are searched for them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.errors import JobError
from headrace.manifest import Manifest, SourceEntry
from headrace.plugins.retrieval.corpus import PLACE_COLUMN
from headrace.plugins.retrieval.passage_index import PassageIndex
from headrace.plugins.retrieval.records import Frame, text_key
from headrace.plugins.retrieval.rows import read_record_ids, read_rows
from headrace.plugins.retrieval.sampling import GroupSampler
from headrace.plugins.retrieval.tokenizer import TokenizedText, Tokenizer
from headrace.shards import Shard
from headrace.store import Store

Hits = tuple[NDArray[Any], NDArray[Any]]
"""What a search found for one query: scores, and the indices of their passages in the `PassagePool`."""


@dataclass
class PassagePool:
    """The passages that are searched. Those that were cut from one document have the same id."""

    ids: list[str]
    keys: NDArray[np.uint64]
    load: Callable[[Sequence[int]], list[TokenizedText]]
    """Returns the passages at some indices."""
    num_truncated: int = 0
    places: list[str] | None = None
    """Where each passage is in its document, if it was cut from one."""

    def iter_blocks(self, size: int) -> Iterator[list[TokenizedText]]:
        count = len(self.ids)
        return (self.load(range(start, min(start + size, count))) for start in range(0, count, size))

    def index_keys(self, wanted: Iterable[int]) -> dict[int, list[int]]:
        """Return the indices of the passages that have each of these keys."""
        indices: dict[int, list[int]] = defaultdict(list)
        for index in np.flatnonzero(np.isin(self.keys, np.fromiter(wanted, np.uint64))).tolist():
            indices[int(self.keys[index])].append(index)
        return indices


@dataclass
class Benchmark:
    """All that scoring needs of one source. The dictionaries are by query id."""

    source: SourceEntry
    pool: PassagePool
    queries: dict[str, TokenizedText] = field(default_factory=dict)
    qrels: dict[str, dict[str, int]] = field(default_factory=dict)
    """The relevance grade of each judged document."""
    positive_keys: dict[str, set[int]] = field(default_factory=dict)
    """The text keys of the query's positives, which show whether training saw them."""
    record_ids: dict[str, str] = field(default_factory=dict)
    """The first record that has the query."""
    negative_keys: dict[str, list[int]] = field(default_factory=dict)
    min_grade: int = 1
    is_made_up: bool = False
    """Whether the queries were made from the documents, and not asked by anyone."""


def load_corpus(store: Store, source: SourceEntry, frame: Frame) -> PassagePool:
    """Return the whole corpus of a collection or of a job's documents."""
    passages, shards = (
        PassageIndex(store, source.tables),
        [Shard(store, each) for each in source.tables["corpus"]],
    )
    keys: NDArray[np.uint64] = np.concatenate([shard.column("key") for shard in shards])

    def read(column: str) -> list[str]:
        return [value for shard in shards for value in shard.table[column].to_pylist()]

    return PassagePool(
        read("id"),
        keys,
        lambda indices: passages.get(keys[np.asarray(indices, np.intp)], frame),
        passages.sum_column("truncated", keys ^ np.uint64(frame.key)),
        read(PLACE_COLUMN) if PLACE_COLUMN in shards[0].table.column_names else None,
    )


def pool_texts(texts: dict[int, TokenizedText], num_truncated: int = 0) -> PassagePool:
    """Return a pool of passages that have only their keys for ids."""
    values, keys = list(texts.values()), np.fromiter(texts, np.uint64)
    return PassagePool(
        [f"{key:016x}" for key in texts], keys, lambda indices: [values[n] for n in indices], num_truncated
    )


def load_benchmark(store: Store, source: SourceEntry, sampler: GroupSampler, index: int) -> Benchmark:
    """Build the benchmark of a source from its held-out rows. `index` is its position in the manifest.

    A source with a corpus has all of it searched. For other data the pool is the passages of the held-out
    groups, and each positive has grade 1. A text to crop gives one query span and one relevant span, which
    are the same in every evaluation.
    """
    rows, passages = list(read_rows(store, source.held_out)), sampler.passages[index]
    has_corpus = "corpus" in source.tables
    benchmark = Benchmark(
        source, load_corpus(store, source, rows[0].passage_frame) if has_corpus else pool_texts({})
    )
    texts: dict[int, TokenizedText] = {}
    framed_keys: set[int] = set()
    for row, record_id in zip(rows, read_record_ids(store, source.held_out), strict=True):
        if row.crop:
            group = sampler.sample(row, "held out")
            query_id, positives = f"q{group.passage_keys[0]:016x}", group.passage_keys
            benchmark.queries[query_id], texts[positives[0]] = sampler.load_texts(group, index)
        else:
            query_id = row.query_id if row.judged else f"q{text_key(row.query_frame.before + row.query):016x}"
            benchmark.queries[query_id] = TokenizedText(
                np.array(row.input_ids[0]), row.query_frame.before, row.query
            )
            positives = row.positives
        if benchmark.pool.places is not None:
            positives = passages.positives_of(text_key(row.query)).tolist()
        benchmark.record_ids.setdefault(query_id, record_id)
        benchmark.positive_keys.setdefault(query_id, set()).update(() if row.crop else positives)
        benchmark.negative_keys.setdefault(query_id, []).extend(row.negatives)
        qrels = benchmark.qrels.setdefault(query_id, {})
        if row.judged:
            qrels |= {document: max(grade, 0) for document, grade in zip(row.judged, row.grades, strict=True)}
            benchmark.min_grade = row.min_grade if benchmark.pool.places is None else 1
        elif not has_corpus:
            keys = row.positives + row.negatives
            texts |= zip(keys, passages.get(keys, row.passage_frame), strict=True)
            framed_keys.update(key ^ row.passage_frame.key for key in keys)
            qrels |= {f"{key:016x}": 1 for key in positives}
    if not has_corpus:
        benchmark.pool = pool_texts(
            texts, passages.sum_column("truncated", np.fromiter(framed_keys, np.uint64))
        )
    _judge_made_up_queries(benchmark)
    return benchmark


def _judge_made_up_queries(benchmark: Benchmark) -> None:
    """Make a pair's query ask for the documents that hold the passages which it was made from."""
    unjudged = {query: keys for query, keys in benchmark.positive_keys.items() if not benchmark.qrels[query]}
    indices = benchmark.pool.index_keys(key for keys in unjudged.values() for key in keys)
    for query, keys in unjudged.items():
        # A neighbouring passage may be boilerplate, which other documents have too.
        shares = Counter(name for key in keys for name in {benchmark.pool.ids[n] for n in indices[key]})
        benchmark.qrels[query] = {name: 1 for name, count in shares.items() if count == max(shares.values())}
        benchmark.is_made_up = True


def ask(store: Store, manifest: Manifest, question: str) -> Benchmark:
    """Return a benchmark of one question without judgments, for `headrace search`.

    It searches the first corpus that a source has, or else the passages of all groups.
    """
    recipe = manifest.recipes[manifest.kind]
    sources = [source for source in manifest.sources if source.train or source.held_out]
    if not sources:
        raise JobError("This job has no samples. Let `pairs` make some, or add questions.")
    source = min(sources, key=lambda source: ("corpus" not in source.tables, not source.held_out))
    row = next(read_rows(store, source.held_out or source.train))
    if "corpus" in source.tables:
        pool = load_corpus(store, source, row.passage_frame)
    else:
        texts: dict[int, TokenizedText] = {}
        for each in manifest.sources:
            passages = PassageIndex(store, each.tables)
            for group in read_rows(store, [*each.train, *each.held_out]):
                keys = group.positives + group.negatives
                texts |= zip(keys, passages.get(keys, group.passage_frame), strict=True)
        if not texts:
            raise JobError("This job has no passages to search. Read its texts with `use: documents`.")
        pool = pool_texts(texts)
    frame = Frame(*recipe.get("saved_prompts", {}).get("query", ()))
    encoded, _ = Tokenizer(store, recipe).encode([(frame, question)], recipe["query_len"], exact=True)
    return Benchmark(source, pool, {"": TokenizedText(encoded.ids, frame.before, question)})
