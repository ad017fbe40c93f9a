"""All samples and passages of one source in memory, for the stages that need them at once."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from headrace.plugins.retrieval.corpus import Corpus
from headrace.plugins.retrieval.records import Sample, text_key
from headrace.plugins.retrieval.settings import RetrievalOptions
from headrace.shards.parts import Item, Listing, RecordIndex
from headrace.shards.topics import Holdout, Topics
from headrace.steps.stage import Workspace


class SourceData:
    """A source's settings, samples and passages, as a stage sees them.

    The data is loaded on first use, so a stage whose result is cached reads none of it. A stage changes the
    samples in place, and then calls `save`.
    """

    def __init__(self, workspace: Workspace, listing: Listing) -> None:
        self.job = workspace.job
        self.store = workspace.store
        self.pool = workspace.pool
        self.listing = listing
        self.source = self.job.sources[listing.source]
        self.settings: Any = self.job.kinds[self.source.kind].settings
        self.options = RetrievalOptions.model_validate(self.source.options)
        self._holdout = Holdout(
            self.job.held_out_fraction(self.source), False, self.job.validation_fraction(self.source)
        )
        self.split_key = self._holdout if self._holdout.validation_fraction else self._holdout.fraction
        """What decides `train_samples`, for cache keys."""

    @cached_property
    def parts(self) -> list[list[Item[Sample]]]:
        """The items of each part of the listing."""
        return [self.store.get_value(part.data, list[Item[Sample]]) for part in self.listing.parts]

    @property
    def samples(self) -> Iterator[Sample]:
        """The samples of both splits, in source order."""
        return (item.value for items in self.parts for item in items)

    @cached_property
    def train_samples(self) -> list[Sample]:
        """The samples that are neither held out nor for validation, in source order."""
        masks = (
            Topics.load(self.store, "", record_index).scored_mask(record_index, self._holdout)
            for record_index in self._record_indexes
        )
        return [
            item.value
            for items, is_held_out in zip(self.parts, masks, strict=True)
            for item in items
            if not is_held_out[item.record]
        ]

    def samples_with_files(self) -> Iterator[tuple[Sample, str]]:
        """Yield every sample with the name of the file that it came from."""
        for part, record_index, items in zip(
            self.listing.parts, self._record_indexes, self.parts, strict=True
        ):
            yield from ((item.value, part.origins[record_index.pieces[item.record]].file) for item in items)

    @cached_property
    def corpus(self) -> Corpus:
        """The documents of a collection. It is empty for any other source."""
        return Corpus(self.store, self.listing.tables.get("corpus", []))

    @cached_property
    def passages(self) -> Mapping[int, str]:
        """Every distinct passage of the groups and of the corpus, by key."""
        texts = (text for s in self.samples for text in (*s.group.positives, *s.group.negatives))
        return ChainMap({text_key(text): text for text in texts}, self.corpus)  # type: ignore[arg-type]

    @cached_property
    def known_positives(self) -> dict[str, set[int]]:
        """For each query text, the keys of its positives in any record of either split."""
        positives: dict[str, set[int]] = {}
        for group in (sample.group for sample in self.samples if not sample.group.crop):
            positives.setdefault(group.query, set()).update(
                map(text_key, group.positives), group.known_positives
            )
        return positives

    def save(self) -> list[str]:
        """Store the parts, with the changes to their samples, and return their digests."""
        return [self.store.put_value(items) for items in self.parts]

    @cached_property
    def _record_indexes(self) -> list[RecordIndex]:
        return [self.store.get_value(part.record_index, RecordIndex) for part in self.listing.parts]
