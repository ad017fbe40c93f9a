"""The chat kind."""

from __future__ import annotations

import json
import re
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import numpy as np
from pydantic import Field, JsonValue, field_validator

from headrace.errors import JobError
from headrace.plugin import Drop, Invalid, Notes, Settings, Tokenized
from headrace.plugins.chat import layouts
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.fitting import Overlong, fit
from headrace.plugins.chat.masks import Masked, Masker
from headrace.plugins.chat.template import Refusal, Template
from headrace.plugins.chat.turns import Turns
from headrace.plugins.chat.validation import validate
from headrace.plugins.fields import as_record, check_fields
from headrace.plugins.language.documents import Document, frame
from headrace.plugins.language.kind import LanguageKind, LanguageSettings
from headrace.plugins.language.sequences import Sequences
from headrace.settings import suggest
from headrace.store import Store
from headrace.tokenizer.vocabulary import load_vocabulary

if TYPE_CHECKING:
    from headrace.job import Job


class ChatSettings(LanguageSettings):
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    template_date: date = date(2026, 1, 1)


class ChatOptions(Settings):
    fields: dict[str, str] = Field(default_factory=dict)
    only_last: bool = False
    overlong: Overlong = "trim"
    reasoning: Literal["keep", "drop"] = "keep"
    tool_list: Literal["keep", "drop"] = "keep"

    @field_validator("fields")
    @classmethod
    def _known(cls, fields: dict[str, str]) -> dict[str, str]:
        return check_fields(fields, layouts.FIELDS)


class Rendered(msgspec.Struct, tag=True, array_like=True, gc=False):
    sequences: list[Masked]


class Chat(LanguageKind[Conversation | Document, Rendered | Document]):
    """Conversations, with tools and reasoning. What the assistant would generate is trained."""

    Settings = ChatSettings
    Options = ChatOptions
    record_type = Conversation | Document
    sample_type = Rendered | Document

    @classmethod
    def resolve(cls, job: Job, settings: ChatSettings, store: Store) -> dict[str, Any]:
        recipe = super().resolve(job, settings, store)
        vocabulary = load_vocabulary(store, recipe["vocabulary"])
        templates = vocabulary.templates
        if settings.chat_template:
            templates = {"default": _read_template(job, settings.chat_template)}
        if "default" not in templates:
            raise JobError(f"{job.model} has no chat template. Name a Jinja file with `chat_template`.")
        words = set(re.findall(r"\w+", " ".join(templates.values())))
        for name in settings.chat_template_kwargs.keys() - words:
            hint = suggest(name, words)
            hint = hint if hint.endswith("?") else "Remove it."
            raise JobError(f"chat_template_kwargs: the template does not use '{name}'. {hint}")
        recipe |= {
            "templates": {name: templates[name] for name in ("default", "tool_use") if name in templates},
            "variables": json.dumps(settings.chat_template_kwargs),  # as text, so the order of keys counts
            "date": settings.template_date.isoformat(),
        }
        turns = [each.turns for each in cls(recipe, cls.Options(), store)._maskers.values()]
        reserved = sorted(set(vocabulary.reserved).union(*(each.markers() for each in turns)))
        return recipe | {
            "stops": sorted({stop for each in turns for stop in each.stops}),
            "vocabulary": store.put_value(msgspec.structs.replace(vocabulary, reserved=reserved)),
        }

    @classmethod
    def parse(cls, raw: object, options: ChatOptions, notes: Notes) -> Conversation | Document:
        record = layouts.parse_record(as_record(raw, options.fields, notes), options.fields, notes)
        if isinstance(record, Conversation):
            record.only_last |= options.only_last
            for message in record.messages if options.reasoning == "drop" else ():
                notes["replies whose reasoning was dropped"] += bool(message.reasoning)
                message.reasoning = ""
            if options.tool_list == "drop" and record.tools:
                notes["conversations whose list of tools was dropped"] += 1
                record.tools = ""
            validate(record, notes)
        return record

    def convert(self, record: Conversation | Document, notes: Notes) -> list[Rendered | Document]:
        if isinstance(record, Document):
            return [
                Document(self.escaper(record.text)) if self.needs_escaping(record.text, notes) else record
            ]
        if not record.replies():
            raise Invalid("nothing to train on", "an augmenter left no reply")
        data = "\0".join(record.strings())
        if self.needs_escaping(data, notes):
            record = record.map_strings(self.escaper)
        masker = self._maskers.get("tool_use" if record.tools else "default") or self._maskers["default"]
        try:
            sequences = masker.mask(record, data)
        except Refusal as refusal:
            raise Invalid("refused by the chat template", str(refusal)) from None
        if remapped := masker.turns.template.remapped_ids(record.messages):
            notes["call ids remapped for the template"] += remapped
        if len(sequences) > 1:
            notes["extra sequences, where the template rewrites history"] += len(sequences) - 1
        return [Rendered(sequences)]

    def tokenize(self, samples: list[Rendered | Document], notes: Notes, *, exact: bool) -> Tokenized:
        groups: list[Sequences] = []
        drops: dict[int, Drop | JobError] = {}
        suspect = False
        chats = [(n, each) for n, s in enumerate(samples) if isinstance(s, Rendered) for each in s.sequences]
        if chats:
            owners, masked = np.array([n for n, _ in chats], np.int64), [each for _, each in chats]
            encoded = self.encode([each.text for each in masked], exact=exact)
            sequences, drops = fit(
                self.encoder, encoded, masked, owners, self.capacity, self.options.overlong, notes
            )
            groups.append(sequences)
            suspect = encoded.suspect
        documents = {n: sample.text for n, sample in enumerate(samples) if isinstance(sample, Document)}
        if documents or not chats:
            encoded = self.encode(list(documents.values()), exact=exact)
            groups.append(frame(encoded, list(documents), self.encoder.vocabulary, self.capacity, notes))
            suspect |= encoded.suspect
        return Sequences.merge(groups).tokenized(drops, suspect)

    @cached_property
    def _maskers(self) -> dict[str, Masker]:
        recipe = self.recipe
        return {
            name: Masker(
                _turns(self.store, recipe["vocabulary"], source, recipe["variables"], recipe["date"])
            )
            for name, source in recipe["templates"].items()
        }


@lru_cache(maxsize=8)
def _turns(store: Store, vocabulary_name: str, source: str, variables: str, today: str) -> Turns:
    vocabulary = load_vocabulary(store, vocabulary_name)
    known = {**vocabulary.named, **msgspec.json.decode(variables)}
    return Turns(Template(source, known, date.fromisoformat(today)), vocabulary)


def _read_template(job: Job, name: str) -> str:
    path = job.folder / name
    try:
        return path.expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise JobError(f"chat_template: cannot read {path}: {cause}.") from None
