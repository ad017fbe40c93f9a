"""Samples the positive and the negatives that a stored row contributes to a step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headrace.manifest import SourceEntry
from headrace.plans.seeds import derive_seed, permutation
from headrace.plugins.retrieval.passage_index import PassageIndex
from headrace.plugins.retrieval.records import text_key
from headrace.plugins.retrieval.rows import ShardRow
from headrace.plugins.retrieval.tokenizer import TokenizedText, Tokenizer
from headrace.store import Store
from headrace.store.hashing import fingerprint


@dataclass(frozen=True)
class SampledGroup:
    """A row, with the passages that were sampled for it in one epoch."""

    row: ShardRow
    passage_keys: list[int]
    """The keys of the positive and then of the negatives."""
    teacher_scores: list[float]
    """The teacher's score for each of those passages, or NaN."""
    known_positives: set[int]
    """The keys of the passages that must not be this query's negatives."""
    spans: tuple[slice, slice] | None = None
    """For a cropped document, the tokens that serve as the query and as the positive."""

    @property
    def num_texts(self) -> int:
        """The number of texts to embed: the query, the passages and the answers."""
        return 1 + len(self.passage_keys) + len(self.row.answers)


class GroupSampler:
    """Samples groups from shard rows, and loads their texts.

    It keeps no random state. A group depends only on the seed and the data, so all ranks sample the same
    one, and a resumed run repeats it.
    """

    def __init__(self, store: Store, recipe: Mapping[str, Any], sources: list[SourceEntry]) -> None:
        self._store = store
        self._recipe = recipe
        self.passages = [PassageIndex(store, source.tables) for source in sources]

    def sample(self, row: ShardRow, *seed: object) -> SampledGroup:
        """Sample one positive and `row.group_size - 1` negatives. In training, `seed` includes the epoch.

        Negatives are sampled without replacement, from a list that is repeated if it is too short. A known
        positive of the query in any source is never a negative. If no negative is left, the group is only
        the positive.
        """
        if row.crop:
            return self._sample_spans(row, seed)
        query_key = text_key(row.query)
        known_positives = {key for source in self.passages for key in source.positives_of(query_key).tolist()}
        row_seed = derive_seed(seed, query_key, row.positives, row.query_id)
        keys = row.positives + row.negatives
        num_positives = len(row.positives)
        indices = [row_seed % num_positives]  # into `keys` and `row.scores`
        negatives = [n for n, key in enumerate(row.negatives, num_positives) if key not in known_positives]
        if negatives:
            num_negatives = row.group_size - 1
            repeated = negatives * math.ceil(num_negatives / len(negatives))
            indices += [repeated[n] for n in permutation(len(repeated), row_seed)[:num_negatives]]
        return SampledGroup(
            row, [keys[n] for n in indices], [row.scores[n] for n in indices], known_positives
        )

    def load_texts(self, group: SampledGroup, source: int) -> list[TokenizedText]:
        """Return the group's query, then its passages, then its answers. `source` is the row's, by index."""
        row = group.row
        if group.spans:
            document, *affixes = row.input_ids
            frames = row.query_frame, row.passage_frame
            decode = self._tokenizer.encoder.decode
            return [
                TokenizedText(
                    np.array(prefix + document[span] + suffix), frame.before, decode(document[span])
                )
                for span, prefix, suffix, frame in zip(
                    group.spans, affixes[0::2], affixes[1::2], frames, strict=True
                )
            ]
        query, *answers = (
            TokenizedText(np.array(ids), row.query_frame.before, text)
            for ids, text in zip(row.input_ids, (row.query, *row.answers), strict=True)
        )
        return [query, *self.passages[source].get(group.passage_keys, row.passage_frame), *answers]

    def _sample_spans(self, row: ShardRow, seed: tuple[object, ...]) -> SampledGroup:
        """Make a pair from two independent spans of a document, as Contriever does (Izacard et al., 2021).

        A span's limit is the least of half the document, `row.crop`, and the room that its instruction and
        the special tokens leave. Its length is uniform between half of that limit and all of it.
        """
        document, *affixes = row.input_ids
        key = int.from_bytes(fingerprint(np.array(document, "<u4").tobytes())[:8])
        spans = []
        for n, max_tokens in enumerate((self._recipe["query_len"], self._recipe["seq_len"])):
            room = max_tokens - len(affixes[2 * n]) - len(affixes[2 * n + 1])
            max_length = max(min(len(document) // 2, row.crop, room), 1)
            length = max_length - derive_seed(seed, key, n, "size") % (max_length // 2 + 1)
            start = derive_seed(seed, key, n, "start") % (len(document) - length + 1)
            spans.append(slice(start, start + length))
        return SampledGroup(row, [key], [math.nan], {key}, (spans[0], spans[1]))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._store, self._recipe)
