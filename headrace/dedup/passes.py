"""Opens a job's parts for `select`, without the records that go because of other records."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from headrace.dedup.decontaminate import Chosen, NgramIndex
from headrace.dedup.exact import duplicates
from headrace.dedup.minhash import near_duplicates
from headrace.dedup.removals import Pairs, Removals
from headrace.dedup.word_hashes import OVERLAP_WORDS, WordHashes
from headrace.errors import JobError
from headrace.parallel.threads import prefetch_map
from headrace.shards import accounting
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Listing, Part, RecordIndex
from headrace.workspace import Workspace

log = logging.getLogger(__name__)


class Deduplicator:
    """Each pass sees only what those before it have left."""

    def __init__(self, workspace: Workspace, listings: Sequence[Listing]) -> None:
        self._job, self._store, self._listings = workspace.job, workspace.store, listings
        self._firsts = [0, *accumulate(len(listing.parts) for listing in listings)]
        self._removals: list[Removals] = []
        self.excluded: dict[str, int] = {}
        """By source with `role: exclude`, its records."""

    def sift(self) -> None:
        job, store, shares = self._job, self._store, f"shares {OVERLAP_WORDS} words in a row with"
        trained = [number for number, source in enumerate(job.sources) if source.role == "train"]
        # Evaluation sources go first: a record that is on both sides must leave the training side.
        every = sorted(range(len(job.sources)), key=trained.__contains__)
        if job.excluded:
            pairs = NgramIndex(store, self._excluded()).overlapping(
                self.parts(trained), lambda part: part.alive
            )
            self._remove(pairs, accounting.OVERLAPS_EXCLUDED, shares)
        if job.dedup != "none":
            self._remove(duplicates(store.scratch, self.parts(every)), accounting.DUPLICATE, "same as")
        if job.dedup == "near":
            self._remove(near_duplicates(store, self.parts(every)), accounting.NEAR_DUPLICATE, "like")
        if job.decontaminate:
            held = NgramIndex(
                store,
                ((n, p.record_index, p.part.word_hashes, p.alive & p.held) for n, p in self.parts(every)),
            )
            pairs = held.overlapping(self.parts(trained), lambda part: part.alive & ~part.held)
            self._remove(pairs, accounting.OVERLAPS_HELD_OUT, shares)

    def parts(self, sources: Iterable[int], *, verify: bool = False) -> Iterator[tuple[int, Candidates]]:
        for source in sources:
            share = self._job.held_out_fraction(self._job.sources[source])

            def opened(part: Part, share: float = share) -> Candidates:
                if verify:
                    self._store.verify(part.data)
                return Candidates(self._store, part, share)

            parts = prefetch_map(opened, self._listings[source].parts, self._store.threads)
            for number, part in enumerate(parts, self._firsts[source]):
                for removals in self._removals:
                    removals.apply(number, part)
                yield number, part

    def close(self) -> None:
        for removals in self._removals:
            removals.close()

    def _remove(self, pairs: Pairs, reason: str, relation: str) -> None:
        parts = [part for listing in self._listings for part in listing.parts]
        self._removals.append(Removals(self._store.scratch, parts, pairs, reason, relation))

    def _excluded(self) -> Iterator[tuple[int, RecordIndex, str, Chosen]]:
        for place, source in enumerate(self._job.excluded, len(self._job.sources)):
            self.excluded[source.name] = wordless = 0
            for number, part in enumerate(self._listings[place].parts, self._firsts[place]):
                record_index = self._store.get_value(part.record_index, RecordIndex)
                worded = int(np.count_nonzero(WordHashes.load(self._store, part.word_hashes).counts))
                self.excluded[source.name] += worded
                wordless += len(record_index.lines) - worded
                yield number, record_index, part.word_hashes, np.ones(len(record_index.lines), bool)
            if not self.excluded[source.name]:
                raise JobError(f"{source.name} holds no records with words, so it would exclude nothing.")
            if wordless:
                log.warning("%s: %d records have no words, so they exclude nothing.", source.name, wordless)
