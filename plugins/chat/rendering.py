"""The base class of the kinds that render conversations with a chat template."""

from __future__ import annotations

import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec

from headrace.errors import JobError
from headrace.models import Model
from headrace.plugin import Guess, Invalid, Notes, Peek, Remedy
from headrace.plugins.chat import placeholders
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.masks import MaskedText, Masker
from headrace.plugins.chat.reply_finder import ReplyFinder
from headrace.plugins.chat.settings import RenderingOptions, RenderingSettings
from headrace.plugins.chat.template import ChatTemplate, RenderError
from headrace.plugins.chat.tool_files import parse_tool_list, read_tool_file
from headrace.plugins.guessing import SMALL_LANGUAGE_MODEL, describe_unused_keys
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


class RenderingKind(HasStages, LanguageKind[RecordT, SampleT]):
    """A kind whose records hold conversations. Provides the chat template, loss masks and the `images` stage.

    A subclass implements `conversations`, calls `apply_options` on each conversation in `parse`, and
    calls `render` in `convert`.
    """

    Settings: ClassVar[type[RenderingSettings]] = RenderingSettings
    has_dialogue = True

    @classmethod
    @abstractmethod
    def conversations(cls, record: RecordT) -> Sequence[Conversation]:
        """Return the conversations in a record. They must not be copies, as the `images` stage edits them."""

    @classmethod
    def load_options(cls, options: RenderingOptions, folder: Path) -> RenderingOptions:
        """Replace the path in `tools` by the tools as JSON text, which keeps the order of their keys."""
        if options.tools is None:
            return options
        if isinstance(options.tools, str):
            tools = read_tool_file(folder / Path(options.tools).expanduser())
        else:
            tools = parse_tool_list({"tools": options.tools}, "tools")
        return options.model_copy(update={"tools": tools})

    @classmethod
    def build_guess(
        cls, certainty: int, peek: Peek, records: list[RecordT], fields: dict[str, str]
    ) -> Guess | None:
        """Return the result of `recognise` for records parsed with `fields`, or None if they hold no chat."""
        conversations = [conversation for record in records for conversation in cls.conversations(record)]
        if not conversations:
            return None
        has_images = any(conversation.has_images() for conversation in conversations)
        template = (files(__package__) / "chatml.jinja").read_text("utf-8")
        remark = "The model has no chat template that shows all of this data, so the job brings its own."
        return Guess(
            certainty,
            _SMALL_VISION_MODEL if has_images else SMALL_LANGUAGE_MODEL,
            {"fields": fields} if fields else {},
            cuts=True,
            demands=has_images,
            remedy=Remedy("chat_template", "chatml.jinja", template, remark),
            remark=describe_unused_keys(peek, fields) if "prompt" in fields else "",
        )

    @classmethod
    def prose(cls, record: RecordT, notes: Notes) -> str:
        conversations = cls.conversations(record)
        # The same words may be about different images.
        if any(conversation.has_images() for conversation in conversations):
            notes["records with images, not compared by their words"] += 1
            return ""
        return "\n".join(text for conversation in conversations for text in conversation.dialogue_texts())

    @classmethod
    def resolve(cls, job: JobInfo, settings: RenderingSettings, store: Store) -> dict[str, Any]:
        """Add the chat templates, their stop tokens and the image processor to the recipe.

        The templates' turn markers become reserved tokens, so that data cannot forge a turn.
        """
        from headrace.plugins.images.processor import describe_processor  # keeps Pillow out of pool workers

        recipe = super().resolve(job, settings, store)
        vocabulary = load_vocabulary(store, recipe["vocabulary"])
        recipe |= {
            "templates": _select_templates(job, settings, vocabulary.templates),
            "variables": json.dumps(settings.chat_template_kwargs),  # as text, so the order of keys counts
            "date": settings.template_date.isoformat(),
            "processor": describe_processor(job.base_model, store, settings.processor_kwargs),
        }
        finders = [masker.finder for masker in cls(recipe, cls.Options(), store)._maskers.values()]
        reserved = sorted(set(vocabulary.reserved).union(*(finder.find_turn_markers() for finder in finders)))
        return recipe | {
            "stops": sorted({stop for finder in finders for stop in finder.stop_tokens}),
            "vocabulary": store.put_value(msgspec.structs.replace(vocabulary, reserved=reserved)),
        }

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        if not any(map(placeholders.has_images, listing.parts)):
            return []
        from headrace.plugins.chat.image_stage import resolve_images  # imports Pillow and aiohttp

        return [Stage("images", "augment", resolve_images, changes_identities=True)]

    @classmethod
    def generates(cls, model: Model) -> bool:
        has_template = any(
            model.read_json(name).get("chat_template")
            for name in ("tokenizer_config.json", "chat_template.json")
        )
        return super().generates(model) and (has_template or (model.folder / "chat_template.jinja").exists())

    def render(self, conversation: Conversation, notes: Notes) -> list[MaskedText]:
        """Apply the chat template, and return the sequences, with one span for each trained reply.

        Special tokens in the data are escaped first, and image tokens are expanded last. A conversation
        without a trained reply gives its generation prompt, as one span of weight 0.
        """
        masker = self.find_masker(has_tools=bool(conversation.tools))
        all_text = "\0".join(conversation.strings())
        if masker.finder.prefill and masker.finder.prefill.closing_tag in all_text:
            conversation = masker.finder.prefill.restore(conversation, notes)
            all_text = "\0".join(conversation.strings())
        if self.needs_escaping(all_text, notes):
            conversation = conversation.map_strings(self.escaper)
        try:
            sequences = masker.mask(conversation, all_text)
        except RenderError as error:
            raise Invalid("refused by the chat template", str(error)) from None
        if remapped_count := masker.finder.template.count_remapped_ids(conversation.messages):
            notes["call ids remapped for the template"] += remapped_count
        if len(sequences) > 1:
            notes["extra sequences, where the template rewrites history"] += len(sequences) - 1
        if self._image_token and conversation.has_images():
            placeholders.expand_image_tokens(sequences, conversation, self._image_token)
        return sequences

    def find_masker(self, *, has_tools: bool) -> Masker:
        """Return the masker of the chat template that renders conversations with or without tools."""
        return self._maskers.get("tool_use" if has_tools else "default") or self._maskers["default"]

    @cached_property
    def _image_token(self) -> str:
        """The processor's image token, or "" if the model takes no images."""
        return str(self.recipe["processor"]["token"]) if self.recipe["processor"] else ""

    @cached_property
    def _maskers(self) -> dict[str, Masker]:
        """A masker for each chat template, by the template's name."""
        recipe = self.recipe
        maskers = {}
        for name, source in recipe["templates"].items():
            finder = _load_reply_finder(
                self.store,
                recipe["vocabulary"],
                source,
                recipe["variables"],
                recipe["date"],
                self._image_token,
            )
            maskers[name] = Masker(finder)
        return maskers


@lru_cache(maxsize=8)
def _load_reply_finder(
    store: Store, vocabulary_digest: str, source: str, variables_json: str, today: str, image_token: str
) -> ReplyFinder:
    """Compile and probe a chat template. The result is cached, so that a worker's parts share it."""
    vocabulary = load_vocabulary(store, vocabulary_digest)
    variables = {**vocabulary.special_tokens_map, **json.loads(variables_json)}
    return ReplyFinder(ChatTemplate(source, variables, date.fromisoformat(today), image_token), vocabulary)


def _select_templates(
    job: JobInfo, settings: RenderingSettings, model_templates: dict[str, str]
) -> dict[str, str]:
    """Return the job's chat template, or else the model's `default` and `tool_use` templates, by name.

    Raises `JobError` if there is none, or if none of them mentions one of the `chat_template_kwargs`.
    """
    templates: dict[str, str] = {
        name: model_templates[name] for name in ("default", "tool_use") if name in model_templates
    }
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
