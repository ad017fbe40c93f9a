"""Finds people's names with a token classification model. Only a job that asks for it imports torch."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from headrace.errors import JobError
from headrace.models.resolve import find_model
from headrace.plugins.filters.detectors import Span

DEFAULT_MODEL = "dslim/bert-base-NER"

_PERSON_LABELS = ("PER", "PERSON", "NAME", "GIVENNAME", "SURNAME", "FIRSTNAME", "LASTNAME")
_WINDOW_TOKENS = 128
"""A long text is read in windows. These models have learnt from sentences, and miss names in long ones."""
_OVERLAP_TOKENS = 32


def find_names(text: str, model: str, folder: Path | None) -> Iterator[Span]:
    if text.lower() != text or not text.isascii() or " " in text:  # and so no role or id
        entities = _load(model, folder)(text, stride=_OVERLAP_TOKENS)
        yield from ((each["start"], each["end"]) for each in entities if _is_person(each["entity_group"]))


def _is_person(label: str) -> bool:
    return label.upper().removeprefix("B-").removeprefix("I-").replace("_", "") in _PERSON_LABELS


@cache
def _load(name: str, folder: Path | None) -> Any:
    from transformers import pipeline

    model = find_model(name, folder or Path())
    if not any(map(_is_person, model.config.get("id2label", {}).values())):
        raise JobError(f"redact: names: {name} has no label for people, such as PER. Try {DEFAULT_MODEL}.")
    tagger = pipeline(
        "token-classification", model.location, revision=model.revision, aggregation_strategy="first"
    )
    assert tagger.tokenizer is not None
    tagger.tokenizer.model_max_length = _WINDOW_TOKENS
    return tagger
