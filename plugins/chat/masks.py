"""Turns a conversation into texts with their trained spans.

The rule takes two renderings for each reply, which is quadratic. So the conversation is rendered once, and
its replies are found by what opens and stops them. The rule then confirms the first reply that stands in each
kind of surroundings, and takes over for every conversation with surroundings in which the two differed.
"""

from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from msgspec import Struct

from headrace.plugins.chat import omissions
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.template import Refusal
from headrace.plugins.chat.turns import Turn, Turns
from headrace.tokenizer.vocabulary import any_of

_Shape = tuple[Hashable, ...]
_role = attrgetter("role")


class Masked(Struct, array_like=True, gc=False):
    text: str
    spans: list[tuple[int, int, float]]
    """(first character, end, weight) of each trained reply."""
    images: list[list[str]] = []
    """For each reply, the images before it. Or nothing."""


class Masker:
    """It learns as it goes, so each part gets a new one: a part's output must depend on that part alone."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self._sought = any_of(turns.template.sought)
        self._numbers: dict[Hashable, int] = {}
        """A number for each kind of surroundings."""
        self._by_shape: dict[Hashable, list[int]] = {}
        self._agrees: dict[int, bool] = {}

    def mask(self, conversation: Conversation, data: str) -> list[Masked]:
        """`data` holds every string of the conversation."""
        messages, tools, replies = conversation.messages, conversation.tools, conversation.replies()
        if not replies:
            prompt = self.turns.template.render(messages, tools, prompt=True)
            return [Masked(prompt, [(0, len(prompt), 0.0)])]
        shapes = self._shapes(messages[: replies[-1] + 1], data)
        keys = self._by_shape.get(shape := (shapes, bool(tools), *replies))
        if keys is None:
            keys = []
            for place, surroundings in zip(replies, _surroundings(shapes, replies, bool(tools)), strict=True):
                if surroundings not in self.turns.complete:
                    omissions.check_structure(self.turns, messages[: place + 1], tools)
                    self.turns.complete.add(surroundings)
                keys.append(self._numbers.setdefault(surroundings, len(self._numbers)))
            self._by_shape[shape] = keys
        turns = self._at_once(conversation, replies, keys)
        return _joined(conversation, replies, turns) if turns else self.by_the_rule(conversation)

    def by_the_rule(self, conversation: Conversation) -> list[Masked]:
        replies = conversation.replies()
        turns = [self.turns.last(conversation.messages[: place + 1], conversation.tools) for place in replies]
        return _joined(conversation, replies, turns)

    def _at_once(self, conversation: Conversation, replies: list[int], keys: list[int]) -> list[Turn]:
        opening = self.turns.opening
        if opening is None or False in map(self._agrees.get, keys):
            return []
        messages = conversation.messages[: replies[-1] + 1]
        if "system" in map(_role, messages[1:]):
            return []  # templates lift these to the top, which changes the context of replies far before them
        text = self.turns.finished(messages, conversation.tools)
        starts, start = {}, 0
        for place, message in enumerate(messages):
            if message.role == "assistant" and place:
                start = text.find(opening, start)
                if start < 0:
                    return []
                starts[place] = start = start + len(opening)
        if opening in text[start:-1]:  # some templates always end on a generation prompt
            return []

        turns = []
        for place, key in zip(replies, keys, strict=True):
            stop = self.turns.stop.search(text, starts[place])
            if stop is None:
                return []
            turns.append(Turn(text, starts[place], stop.end()))
            if key not in self._agrees:
                self._agrees[key] = self._confirmed(turns[-1], messages[: place + 1], conversation.tools)
                if not self._agrees[key]:
                    return []
        return turns

    def _confirmed(self, turn: Turn, messages: Sequence[Message], tools: str) -> bool:
        try:
            text, start, end = self.turns.last(messages, tools)
        except Refusal:
            return False
        return (start, end) == (turn.start, turn.end) and turn.text.startswith(text[:end])

    def _shapes(self, messages: Sequence[Message], data: str) -> tuple[_Shape, ...]:
        """Of each message, all that templates are seen to branch on."""
        # On long texts, several plain searches are far quicker than one for a pattern.
        sought = any(map(data.__contains__, self.turns.template.sought)) and self._sought
        return tuple(
            [
                (
                    message.role,
                    bool(message.content) and not message.content.isspace(),
                    bool(message.reasoning),
                    bool(message.images),
                    min(len(message.calls), 2) if message.calls else 0,
                    sought and frozenset(sought.findall(message.content)),
                )
                for message in messages
            ]
        )


def _surroundings(shapes: tuple[_Shape, ...], replies: list[int], tools: bool) -> Iterator[Hashable]:
    last_question = max((n for n, shape in enumerate(shapes) if shape[0] == "user"), default=-1)
    history, seen = frozenset[_Shape](), 0
    for place in replies:
        # Besides its neighbours: the kinds of message in its history that templates drop or move.
        for number, shape in enumerate(shapes[seen:place], seen):
            if shape not in history and (any(shape[2:]) or (number and shape[0] == "system")):
                history |= {shape}
        seen = place
        yield tools, shapes[0], history, shapes[max(place - 1, 0) : place + 2], place < last_question


def _joined(conversation: Conversation, replies: list[int], turns: list[Turn]) -> list[Masked]:
    """Turns share a sequence for as long as each one's text continues the one before."""
    sequences: list[Masked] = []
    for place, (text, start, end) in zip(replies, turns, strict=True):
        reply = conversation.messages[place]
        omissions.check_reply(reply, text[start:end])
        last = sequences[-1] if sequences else None
        if (
            last
            and last.spans[-1][1] <= start
            and (text is last.text or text.startswith(last.text[: last.spans[-1][1]]))
        ):
            last.text = text
        else:
            sequences.append(last := Masked(text, []))
        last.spans.append((start, end, reply.weight))
    return sequences
