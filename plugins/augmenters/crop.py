"""The `crop` augmenter: unsupervised retrieval pairs by independent cropping, as in Contriever."""

from collections.abc import Iterator
from random import Random
from typing import Any

from pydantic import PositiveInt

from headrace.plugin import Augmenter, Settings
from headrace.plugins.language.documents import Document
from headrace.plugins.retrieval.records import Group


class CropSettings(Settings):
    """The keys of the `crop` augmenter."""

    max_tokens: PositiveInt = 256
    """The most tokens in each of the two spans that are cropped from a document."""


class Crop(Augmenter[Any]):
    """For retrieval: makes a pair from two spans of an unlabelled document, new ones in every epoch."""

    Settings = CropSettings
    record_type = Document
    random = False  # it only marks the document; the spans are drawn when a batch is built

    def augment(self, record: Document, rng: Random) -> Iterator[Group]:
        yield Group(record.text, [], crop=self.settings.max_tokens)
