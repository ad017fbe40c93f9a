"""Draws one group from a stored row. Every choice derives from the seed, the epoch and the sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headrace.manifest import SourceEntry
from headrace.plans.seeds import derive_seed, permutation
from headrace.plugins.retrieval.passages import Passages
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import Stored
from headrace.plugins.retrieval.tokenizer import Text, Tokenizer
from headrace.store import Store
from headrace.store.hashing import fingerprint


@dataclass(frozen=True)
class Drawn:
    row: Stored
    keys: list[int]
    """The positive and then the negatives."""
    scores: list[float]
    known: set[int]
    """The passages that must not be this query's negatives."""
    spans: tuple[slice, slice] | None = None

    @property
    def size(self) -> int:
        """Its texts: the query, the passages, and then the answers."""
        return 1 + len(self.keys) + len(self.row.answers)


class Drawer:
    def __init__(self, store: Store, recipe: Mapping[str, Any], sources: list[SourceEntry]) -> None:
        self._store, self._recipe = store, recipe
        self.passages = [Passages(store, source.tables) for source in sources]

    def draw(self, row: Stored, *seed: object) -> Drawn:
        if row.crop:
            return self._crop(row, seed)
        query = text_key(row.query)
        known = {key for source in self.passages for key in source.positives_of(query).tolist()}
        sample = derive_seed(seed, query, row.positives, row.query_id)
        first = len(row.positives)
        usable = [first + n for n, key in enumerate(row.negatives) if key not in known]
        wanted = row.group_size - 1 if usable else 0
        repeated = usable * -(-wanted // max(len(usable), 1))
        places = [sample % first, *(repeated[n] for n in permutation(len(repeated), sample)[:wanted])]
        keys = row.positives + row.negatives
        return Drawn(row, [keys[n] for n in places], [row.scores[n] for n in places], known)

    def texts(self, drawn: Drawn, source: int) -> list[Text]:
        row = drawn.row
        if drawn.spans:
            document, *around = row.input_ids
            pairs = zip(
                drawn.spans, around[0::2], around[1::2], (row.query_frame, row.passage_frame), strict=True
            )
            decode = self._tokenizer.encoder.decode
            return [
                Text(np.array(a + document[span] + b), f.before, decode(document[span]))
                for span, a, b, f in pairs
            ]
        query, *answers = (
            Text(np.array(ids), row.query_frame.before, text)
            for ids, text in zip(row.input_ids, (row.query, *row.answers), strict=True)
        )
        return [query, *self.passages[source].get(drawn.keys, row.passage_frame), *answers]

    def _crop(self, row: Stored, seed: tuple[object, ...]) -> Drawn:
        """Two independent spans. Each has from half to all of the most that it may have."""
        document, *around = row.input_ids
        key = int.from_bytes(fingerprint(np.array(document, "<u4").tobytes())[:8])
        spans = []
        for side, limit in enumerate((self._recipe["query_len"], self._recipe["seq_len"])):
            room = limit - len(around[2 * side]) - len(around[2 * side + 1])
            most = max(min(len(document) // 2, row.crop, room), 1)
            size = most - derive_seed(seed, key, side, "size") % (most // 2 + 1)
            start = derive_seed(seed, key, side, "start") % (len(document) - size + 1)
            spans.append(slice(start, start + size))
        return Drawn(row, [key], [math.nan], {key}, (spans[0], spans[1]))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._store, self._recipe)
