"""The contracts of converters, which reshape raw records, and of filters and augmenters, for parsed ones."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from headrace.plugin.base import InlinePlugin, Notes, Plugin

RecordT = TypeVar("RecordT")


class Converter(InlinePlugin, ABC):
    """Turns a source's raw record into raw records in a layout that the kind knows.

    A converter runs before parsing, so it sees every record, and deduplication and the held-out split see its
    output. A source names it as `converter: NAME`, or as `converter: {use: NAME, key: value}` to set the keys
    of its `Settings`. Values that differ from the defaults are part of the cache key.

        class Titled(Converter):
            class Settings(Settings):
                separator: str = ": "

            def convert(self, raw):
                yield {"text": raw["title"] + self.settings.separator + raw["body"]}
    """

    @abstractmethod
    def convert(self, raw: Any) -> Iterable[object]:
        """Yield the records that replace `raw`. Each is counted on its own, with the origin of `raw`.

        Raise `Drop`, or yield nothing, to leave the record out. A `LookupError`, `TypeError`, `ValueError` or
        `AttributeError` is taken to mean that the record has another shape, and makes it invalid.
        """


class Filter(InlinePlugin, ABC, Generic[RecordT]):
    """Drops or rewrites a parsed record, whichever split it is in.

    The job names its filters under `filters`, as `NAME` or `{use: NAME, key: value}`. They run in order,
    before deduplication and the augmenters. A rewritten record stays in the split that it had, even if it
    now equals one in the other. A rewritten conversation is validated again.

        class DropShort(Filter):
            record_type = Document

            def filter(self, record):
                if len(record.text) < 20:
                    raise Drop("too short")
                return record
    """

    record_type: ClassVar[type] = object
    """The class of the records that it takes. Records of other classes pass by unchanged."""

    @abstractmethod
    def filter(self, record: RecordT) -> RecordT:
        """Return the record, changed or not, or raise `Drop` to leave it out."""


class RawFilter(Filter[Any]):
    """A filter of raw records, which runs before they are first stored. Built-in plugins only.

    What it takes out is in no file of the store. So it goes before the converter and all other filters.
    """

    def filter(self, record: Any) -> Any:
        return record

    @abstractmethod
    def open(self, folder: Path | None, join_keys: Collection[str]) -> "RawFilterFunctions":
        """Prepare to filter one source. `folder` is the job's. Values of `join_keys` must stay distinct."""

    def identify_model(self, folder: Path | None) -> str | None:
        """Return the identity of the model that it runs, if it has one."""
        return None

    @property
    def keeps_downloads(self) -> bool:
        """Whether the user has allowed the store to cache downloads that hold what it takes out."""
        return False


class RawFilterFunctions(Protocol):
    def filter(self, raw: object, notes: Notes) -> object:
        """Return `raw` itself or a changed copy, or raise `Drop`."""

    def clean(self, text: str) -> str:
        """Return a message without what the filter takes out."""

    def would_change(self, raw: object) -> bool:
        """Return whether a converter's output holds what the filter takes out."""


class Augmenter(Plugin, ABC, Generic[RecordT]):
    """Turns a parsed record into the records that replace it: variants of it, a cleaned copy, or none.

    The augmenters under the job's `augment` run in order, after each record has been assigned to its split.
    Held-out records skip every random augmenter, and an augmenter is random unless it says otherwise.
    To drop or clean the records of every split, write a `Filter`.

        class Shout(Augmenter):
            record_type = Document

            def augment(self, record, rng):
                yield Document(record.text.upper()) if rng.random() < 0.1 else record
    """

    record_type: ClassVar[type]
    """The class of the records that it takes. Records of other classes pass by unchanged."""

    random: ClassVar[bool] = True
    """Whether it draws from `rng`. A random augmenter is applied to training records only, and may have
    several `variants`. One that is not random is applied once to every record, held-out ones included."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @classmethod
    def draws(cls, settings: Any) -> bool:
        """Return whether the augmenter is random under these settings. The default is `random`."""
        return cls.random

    @abstractmethod
    def augment(self, record: RecordT, rng: Random) -> Iterable[RecordT]:
        """Yield the records that replace `record`. Raise `Drop`, or yield nothing, to leave it out.

        Take all randomness from `rng`. It is seeded by the job's seed, the record's content and the variant,
        so the result is the same with any number of workers. Do not change `record` in place, since each
        variant is made from the same object.
        """

    def augment_last(self, record: RecordT, rng: Random) -> Iterable[RecordT]:
        """Augment for a job in which no augmenter follows. Built-in plugins only.

        Only the kind sees the result, so one record may stand for many, which the kind makes as it needs.
        """
        return self.augment(record, rng)
