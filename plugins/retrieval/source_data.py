"""A source's samples and passages in memory, for the stages that need all of them."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from headrace.models import Model
from headrace.plugins.retrieval.corpus import Corpus
from headrace.plugins.retrieval.records import Sample, text_key
from headrace.plugins.retrieval.settings import RetrievalOptions, RetrievalSettings
from headrace.shards.parts import Item, Listing, RecordIndex
from headrace.steps.stage import Workspace

if TYPE_CHECKING:
    from headrace.plugins.retrieval.frozen import Frozen


class Contents:
    """Nothing is read until it is asked for, so a cached stage costs nothing."""

    def __init__(self, workspace: Workspace, listing: Listing) -> None:
        self.job, self.store, self.pool, self.listing = (
            workspace.job,
            workspace.store,
            workspace.pool,
            listing,
        )
        self.source = self.job.sources[listing.source]
        self.settings = RetrievalSettings.model_validate(self.job.kinds[self.source.kind].values)
        self.options = RetrievalOptions.model_validate(self.source.options)
        self.share = self.job.held_out_fraction(self.source)

    @cached_property
    def parts(self) -> list[list[Item[Sample]]]:
        return [self.store.get_value(part.data, list[Item[Sample]]) for part in self.listing.parts]

    @property
    def samples(self) -> Iterator[Sample]:
        return (item.value for items in self.parts for item in items)

    @cached_property
    def training(self) -> list[Sample]:
        masks = (record_index.held_out(self.share) for record_index in self._record_indexes)
        return [
            i.value
            for items, held in zip(self.parts, masks, strict=True)
            for i in items
            if not held[i.record]
        ]

    def with_files(self) -> Iterator[tuple[Sample, str]]:
        for part, record_index, items in zip(
            self.listing.parts, self._record_indexes, self.parts, strict=True
        ):
            yield from ((item.value, part.origins[record_index.pieces[item.record]].file) for item in items)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.store, self.listing.tables.get("corpus", []))

    @cached_property
    def passages(self) -> Mapping[int, str]:
        """Every distinct passage, by key."""
        own = (text for sample in self.samples for text in (*sample.group.positives, *sample.group.negatives))
        return ChainMap({text_key(text): text for text in own}, self.corpus)  # type: ignore[arg-type]

    @cached_property
    def positives(self) -> dict[str, set[int]]:
        """For each query text, the keys of its positives in any record."""
        known: dict[str, set[int]] = {}
        for group in (sample.group for sample in self.samples if not sample.group.crop):
            known.setdefault(group.query, set()).update(map(text_key, group.positives), group.known)
        return known

    def frozen(self, model: Model) -> "Frozen":
        from headrace.plugins.retrieval.frozen import Frozen  # pool workers do without torch

        return Frozen(
            model, self.store, self.job.execution.device, self.settings.trust_remote_code, self.pool
        )

    def save(self) -> list[str]:
        """Stores the parts, with whatever was changed in their samples."""
        return [self.store.put_value(items) for items in self.parts]

    @cached_property
    def _record_indexes(self) -> list[RecordIndex]:
        return [self.store.get_value(part.record_index, RecordIndex) for part in self.listing.parts]
