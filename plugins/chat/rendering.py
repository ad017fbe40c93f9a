"""The base of kinds whose records hold conversations: their settings, template and images."""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugin import Guess, Invalid, Notes, Peek, Remedy
from headrace.plugins.chat import placeholders
from headrace.plugins.chat.conversation import WITH_IMAGES, Conversation
from headrace.plugins.chat.masks import Masked, Masker
from headrace.plugins.chat.settings import RenderingOptions, RenderingSettings
from headrace.plugins.chat.template import Refusal, Template
from headrace.plugins.chat.turns import Turns
from headrace.plugins.guessing import SMALL_LANGUAGE_MODEL, unused_keys
from headrace.plugins.language.kind import LanguageKind
from headrace.settings.base import suggest
from headrace.shards.parts import Listing
from headrace.steps.stage import HasStages, Stage
from headrace.store import Store
from headrace.strings.encoding import decode_text
from headrace.tokenizer.vocabulary import load_vocabulary

if TYPE_CHECKING:
    from headrace.plugin.job_info import JobInfo

RecordT = TypeVar("RecordT")
SampleT = TypeVar("SampleT")

_SMALL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def leave_out(conversation: Conversation, options: RenderingOptions, notes: Notes) -> None:
    """Removes what the options say to train without."""
    for message in conversation.messages if options.reasoning == "drop" else ():
        notes["replies whose reasoning was dropped"] += bool(message.reasoning)
        message.reasoning = ""
    if options.tool_list == "drop" and conversation.tools:
        notes["conversations whose list of tools was dropped"] += 1
        conversation.tools = ""
    if conversation.has_images():
        notes[WITH_IMAGES if options.images == "keep" else "conversations whose images were dropped"] += 1
        placeholders.remove(conversation.messages if options.images == "drop" else ())


class RenderingKind(HasStages, LanguageKind[RecordT, SampleT]):
    Settings: ClassVar[type[RenderingSettings]] = RenderingSettings
    chats = True

    @classmethod
    @abstractmethod
    def conversations(cls, record: RecordT) -> Sequence[Conversation]: ...

    @classmethod
    def guess(
        cls, certainty: int, peek: Peek, records: list[RecordT], fields: dict[str, str]
    ) -> Guess | None:
        """For `recognise`, if the records hold a conversation."""
        conversations = [each for record in records for each in cls.conversations(record)]
        if not conversations:
            return None
        images = any(each.has_images() for each in conversations)
        template = (files(__package__) / "chatml.jinja").read_text("utf-8")
        remark = "The model has no chat template that shows all of this data, so the job brings its own."
        return Guess(
            certainty,
            _SMALL_VISION_MODEL if images else SMALL_LANGUAGE_MODEL,
            {"fields": fields} if fields else {},
            cuts=True,
            demands=images,
            remedy=Remedy("chat_template", "chatml.jinja", template, remark),
            remark=unused_keys(peek, fields) if "prompt" in fields else "",
        )

    @classmethod
    def prose(cls, record: RecordT, notes: Notes) -> str:
        conversations = cls.conversations(record)
        if any(each.has_images() for each in conversations):  # equal words may be about other pictures
            notes["records with images, not compared by their words"] += 1
            return ""
        return "\n".join(text for each in conversations for text in each.said())

    @classmethod
    def resolve(cls, job: JobInfo, settings: RenderingSettings, store: Store) -> dict[str, Any]:
        from headrace.plugins.images.processor import describe_processor  # pool workers do without Pillow

        recipe = super().resolve(job, settings, store)
        vocabulary = load_vocabulary(store, recipe["vocabulary"])
        recipe |= {
            "templates": _templates(job, settings, vocabulary.templates),
            "variables": json.dumps(settings.chat_template_kwargs),  # as text, so the order of keys counts
            "date": settings.template_date.isoformat(),
            "processor": describe_processor(job.base_model, store, settings.processor_kwargs),
        }
        turns = [each.turns for each in cls(recipe, cls.Options(), store)._maskers.values()]
        reserved = sorted(set(vocabulary.reserved).union(*(each.markers() for each in turns)))
        return recipe | {
            "stops": sorted({stop for each in turns for stop in each.stops}),
            "vocabulary": store.put_value(msgspec.structs.replace(vocabulary, reserved=reserved)),
        }

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        if not any(WITH_IMAGES in part.notes for part in listing.parts):
            return []
        from headrace.plugins.chat.images import images

        return [Stage("images", "augment", images)]

    @classmethod
    def generates(cls, model: Model) -> bool:
        stated = any(
            model.json(name).get("chat_template") for name in ("tokenizer_config.json", "chat_template.json")
        )
        return super().generates(model) and (stated or (model.folder / "chat_template.jinja").exists())

    def render(self, conversation: Conversation, notes: Notes) -> list[Masked]:
        """Its texts, with a span for each of its `replies`. With none, its prompt is one weightless span."""
        data = "\0".join(conversation.strings())
        if self.needs_escaping(data, notes):
            conversation = conversation.map_strings(self.escaper)
        masker = (
            self._maskers.get("tool_use" if conversation.tools else "default") or self._maskers["default"]
        )
        try:
            sequences = masker.mask(conversation, data)
        except Refusal as refusal:
            raise Invalid("refused by the chat template", str(refusal)) from None
        if remapped := masker.turns.template.remapped_ids(conversation.messages):
            notes["call ids remapped for the template"] += remapped
        if len(sequences) > 1:
            notes["extra sequences, where the template rewrites history"] += len(sequences) - 1
        if self._image_token and conversation.has_images():
            placeholders.expand(sequences, conversation, self._image_token)
        return sequences

    @cached_property
    def _image_token(self) -> str:
        return str(self.recipe["processor"]["token"]) if self.recipe["processor"] else ""

    @cached_property
    def _maskers(self) -> dict[str, Masker]:
        vocabulary, variables, today = map(self.recipe.__getitem__, ("vocabulary", "variables", "date"))
        return {
            name: Masker(_turns(self.store, vocabulary, source, variables, today, self._image_token))
            for name, source in self.recipe["templates"].items()
        }


@lru_cache(maxsize=8)
def _turns(store: Store, name: str, source: str, variables: str, today: str, image_token: str) -> Turns:
    vocabulary = load_vocabulary(store, name)
    known = {**vocabulary.named, **json.loads(variables)}
    return Turns(Template(source, known, date.fromisoformat(today), image_token), vocabulary)


def _templates(job: JobInfo, settings: RenderingSettings, stock: dict[str, str]) -> dict[str, str]:
    templates: dict[str, str] = {name: stock[name] for name in ("default", "tool_use") if name in stock}
    if settings.chat_template:
        path = job.folder / settings.chat_template
        try:
            templates = {"default": decode_text(path.expanduser().read_bytes())}
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise JobError(f"chat_template: cannot read {path}: {cause}.") from None
    if "default" not in templates:
        raise JobError(f"{job.model} has no chat template. Name a Jinja file with `chat_template`.")
    words = set(re.findall(r"\w+", " ".join(templates.values())))
    for name in settings.chat_template_kwargs.keys() - words:
        hint = suggest(name, words)
        hint = hint if hint.endswith("?") else "Remove it."
        raise JobError(f"chat_template_kwargs: the template does not use '{name}'. {hint}")
    return templates
