"""Renders and masks plain conversations without Jinja, once a few of the same outline have been seen.

A *skeleton* is what a template writes around the texts of such a conversation, with the replies' spans. It
comes from a trace, which holds for all plain texts, so it gives exactly the template's text.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any, Self

from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.template import ESCAPE_IN_JSON, ChatTemplate

Span = tuple[int, int, float]

_MIN_SIGHTINGS = 4
"""A trace costs as much as a few renderings, so rare outlines get none."""
_MAX_MESSAGES = 24

_get_content = attrgetter("content")
_get_outline = attrgetter("role", "weight", "name", "call_id")


@dataclass(frozen=True, slots=True)
class _Skeleton:
    literals: list[str]
    select: Any
    """Takes the messages' texts followed by `literals`, and returns the pieces of the rendering."""
    spans: list[tuple[int, int, int, int, float]]
    """For each reply's start and end, its piece and its offset in it. Then its weight."""
    needs_stripped_texts: bool

    @classmethod
    def learn(
        cls, template: ChatTemplate, example: Conversation, text: str, spans: list[Span]
    ) -> Self | None:
        """Return the skeleton, given an example's text and spans, or None if the template allows none."""
        if not (traced := template.trace(example.messages, example.tools)):
            return None
        pieces, needs_stripped_texts = traced
        texts = list(map(_get_content, example.messages))
        filled = [texts[piece] if isinstance(piece, int) else piece for piece in pieces]
        starts = [0, *accumulate(map(len, filled))]
        places = []
        for reply, (start, end, weight) in zip(example.reply_indices(), spans, strict=True):
            first, last = (sum(each <= position for each in starts) - 1 for position in (start, end))
            place = first, start - starts[first], last, end - starts[last]
            is_in_a_text = any(offset and type(pieces[n]) is int for n, offset in (place[:2], place[2:]))
            if is_in_a_text or reply not in pieces[first:last]:
                return None
            places.append((*place, weight))
        if "".join(filled) != text or len(pieces) < 2:
            return None
        numbers = (each if isinstance(each, int) else len(texts) + n for n, each in enumerate(pieces))
        return cls(list(map(str, pieces)), itemgetter(*numbers), places, needs_stripped_texts)


class Skeletons:
    """The skeletons of one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._markup: Sequence[str] = [*template.markup, ESCAPE_IN_JSON]
        self._skeletons: dict[Hashable, _Skeleton | None] = {}
        self._sightings: Counter[Hashable] = Counter()

    def outline(self, conversation: Conversation, all_text: str) -> Hashable:
        """Return all that a conversation has besides its texts, or None if it is not plain."""
        messages = conversation.messages
        if len(messages) > _MAX_MESSAGES:
            return None
        for message in messages:
            text = message.content
            if message.calls or message.images or message.reasoning or not text or text.isspace():
                return None
        for markup in self._markup:
            if markup in all_text:
                return None
        return conversation.tools, conversation.only_last, *map(_get_outline, messages)

    def fill(self, outline: Hashable, conversation: Conversation) -> tuple[str, list[Span]] | None:
        """Return the conversation's text and its replies' spans, or None if no skeleton applies."""
        if not (skeleton := self._skeletons.get(outline)):
            return None
        texts = list(map(_get_content, conversation.messages))
        if skeleton.needs_stripped_texts and texts != list(map(str.strip, texts)):
            return None
        pieces = skeleton.select(texts + skeleton.literals)
        starts = [0, *accumulate(map(len, pieces))]
        spans = [(starts[a] + i, starts[b] + j, weight) for a, i, b, j, weight in skeleton.spans]
        return "".join(pieces), spans

    def note(self, outline: Hashable, conversation: Conversation, text: str, spans: list[Span]) -> None:
        """Take note of a plain conversation that the template has rendered, and whose spans are known."""
        if outline not in self._skeletons and all(
            m.content == m.content.strip() for m in conversation.messages
        ):
            self._sightings[outline] += 1
            if self._sightings[outline] == _MIN_SIGHTINGS:
                self._skeletons[outline] = _Skeleton.learn(self._template, conversation, text, spans)
