"""Runs a job's deduplication and decontamination passes in order, for the `select` task."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from headrace.dedup.decontaminate import NgramIndex, ProtectedPart
from headrace.dedup.eval_overlap import find_eval_overlaps
from headrace.dedup.exact import find_duplicates
from headrace.dedup.minhash import find_near_duplicates
from headrace.dedup.removals import LOCATION, Matches, Removals
from headrace.dedup.word_hashes import OVERLAP_WORDS, WordHashes
from headrace.errors import JobError
from headrace.parallel.threads import prefetch_map
from headrace.runs.defaults import find_holdout, find_holdout_by
from headrace.shards import accounting
from headrace.shards.candidates import Candidates
from headrace.shards.parts import Listing, Part, RecordIndex
from headrace.shards.topics import Holdout, Mask, NearCopies, concat_keys, to_keys
from headrace.store.spill import Rows
from headrace.workspace import Workspace

log = logging.getLogger(__name__)

_OVERLAP_RELATION = f"shares {OVERLAP_WORDS} words in a row with"


class Deduplicator:
    """Finds the records that must be dropped because of other records, and opens parts without them.

    `listings` has one listing for each of `Job.inputs`. Call `run_passes`, read the result with `iter_parts`,
    and then call `close` to delete the temporary files.
    """

    def __init__(self, workspace: Workspace, listings: Sequence[Listing]) -> None:
        self._job = workspace.job
        self._store = workspace.store
        self._listings = listings
        self._is_by_topic = find_holdout_by(workspace) == "topic"
        self._holdouts = [find_holdout(workspace, source) for source in workspace.job.sources]
        self._part_offsets = [0, *accumulate(len(listing.parts) for listing in listings)]
        """For each source, the number of its first part. Parts are numbered across all sources."""
        self._removals: list[Removals] = []
        self.excluded_counts: dict[str, int] = {}
        """For each source with `role: exclude`, by name, the number of its records that have words."""
        self.near_copies = NearCopies(concat_keys([]), concat_keys([]))
        """The records that `dedup: near` has dropped."""

    def run_passes(self) -> None:
        """Run the passes that the job asks for. Each sees only the records that the earlier ones left.

        The order is: overlap with excluded sources, exact duplicates, near duplicates, the topics of
        evaluation sources, and overlap with the words of held-out and then of validation records.
        """
        job, store = self._job, self._store
        train_sources = [number for number, source in enumerate(job.sources) if source.role == "train"]
        eval_sources = [number for number in range(len(job.sources)) if number not in train_sources]
        # The first copy of a duplicate stays, and it must be the one in an evaluation source.
        all_sources = eval_sources + train_sources
        if job.excluded:
            index = NgramIndex(store, self._iter_excluded_parts())
            matches = index.find_overlaps(self.iter_parts(train_sources), lambda part: part.is_kept)
            self._remove(matches, accounting.OVERLAPS_EXCLUDED, _OVERLAP_RELATION)
            del index  # it is large, and the later passes need the memory
        if job.dedup != "none":
            matches = find_duplicates(store.scratch, self.iter_parts(all_sources))
            self._remove(matches, accounting.DUPLICATE, "same as")
        if job.dedup == "near":
            matches = find_near_duplicates(store, self.iter_parts(all_sources))
            pairs = list(matches)
            self._remove(pairs, accounting.NEAR_DUPLICATE, "like")
            self.near_copies = self._identify(pairs)
        if eval_sources and self._is_by_topic:
            matches = find_eval_overlaps(self.iter_parts(eval_sources), self.iter_parts(train_sources))
            self._remove(matches, accounting.OVERLAPS_HELD_OUT, "has the topic of")
        if job.decontaminate:
            self._decontaminate(all_sources, train_sources, lambda part: part.is_held_out)
        if job.decontaminate and job.needs_validation:
            self._decontaminate(
                train_sources, train_sources, lambda part: part.is_held_out | part.is_validation
            )

    def iter_parts(self, sources: Iterable[int], *, verify: bool = False) -> Iterator[tuple[int, Candidates]]:
        """Yield each part of the sources with its number, after dropping what the passes have found so far.

        `verify` also checks each shard against its digest.
        """
        for source in sources:
            open_part = partial(self._open_part, holdout=self._holdouts[source], verify=verify)
            parts = prefetch_map(open_part, self._listings[source].parts, self._store.max_concurrent_reads)
            for number, part in enumerate(parts, self._part_offsets[source]):
                for removals in self._removals:
                    removals.apply(number, part)
                yield number, part

    def close(self) -> None:
        for removals in self._removals:
            removals.close()

    def _open_part(self, part: Part, *, holdout: Holdout, verify: bool) -> Candidates:
        if verify:
            self._store.verify(part.data)
        return Candidates(self._store, part, holdout)

    def _remove(self, matches: Matches, reason: str, relation: str) -> None:
        """Consume a pass's matches, so that `iter_parts` drops those records from now on."""
        parts = [part for listing in self._listings for part in listing.parts]
        self._removals.append(Removals(self._store.scratch, parts, matches, reason, relation))

    def _identify(self, matches: Sequence[tuple[Rows, Rows]]) -> NearCopies:
        """Look up the identities of both records of each match, reading each record index once."""
        parts = [part for listing in self._listings for part in listing.parts]
        locations = np.concatenate([np.empty((2, 0), LOCATION), *map(np.stack, matches)], axis=1).ravel()
        identities = np.empty(len(locations), np.uint64)
        order = np.argsort(locations["part"], kind="stable")
        numbers, starts = np.unique(locations["part"][order], return_index=True)
        for number, positions in zip(numbers.tolist(), np.split(order, starts)[1:], strict=True):
            record_index = self._store.get_value(parts[number].record_index, RecordIndex)
            identities[positions] = to_keys(record_index.identities)[locations["record"][positions]]
        return NearCopies(*identities.reshape(2, -1))

    def _decontaminate(
        self, sources: list[int], train_sources: list[int], is_protected: Callable[[Candidates], Mask]
    ) -> None:
        """Drop the other records of `train_sources` that overlap the protected ones of `sources`."""
        protected = (
            ProtectedPart(number, part.record_index, part.part.word_hashes, part.is_kept & is_protected(part))
            for number, part in self.iter_parts(sources)
        )
        matches = NgramIndex(self._store, protected).find_overlaps(
            self.iter_parts(train_sources), lambda part: part.is_kept & ~is_protected(part)
        )
        self._remove(matches, accounting.OVERLAPS_HELD_OUT, _OVERLAP_RELATION)

    def _iter_excluded_parts(self) -> Iterator[ProtectedPart]:
        """Yield the parts of the sources with `role: exclude`, and fill in `excluded_counts`."""
        for source_number, source in enumerate(self._job.excluded, len(self._job.sources)):
            num_records = num_with_words = 0
            parts = self._listings[source_number].parts
            for number, part in enumerate(parts, self._part_offsets[source_number]):
                record_index = self._store.get_value(part.record_index, RecordIndex)
                num_records += len(record_index.lines)
                num_with_words += int(np.count_nonzero(WordHashes.load(self._store, part.word_hashes).counts))
                yield ProtectedPart(
                    number, record_index, part.word_hashes, np.ones(len(record_index.lines), bool)
                )
            self.excluded_counts[source.name] = num_with_words
            if not num_with_words:
                raise JobError(f"{source.name} holds no records with words, so it would exclude nothing.")
            if num_empty := num_records - num_with_words:
                log.warning("%s: %d records have no words, so they exclude nothing.", source.name, num_empty)
