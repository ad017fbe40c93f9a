"""Turns a prompt's judged replies into comparisons, and leaves out those that teach nothing."""

from collections.abc import Hashable
from itertools import combinations
from typing import NamedTuple

from msgspec import structs

from headrace.plugin import Drop, Notes
from headrace.plugins.chat import logs
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.preference.records import EQUAL_REPLIES, TIE, Comparison, Feedback

Reply = list[Message]
"""What follows the prompt, or in some layouts a whole conversation."""


class Judged(NamedTuple):
    """A record's replies, and a rating of each. Two replies with a verdict have the ratings 1 and 0."""

    replies: list[Reply]
    ratings: list[float]


def identify_messages(messages: list[Message]) -> Hashable:
    """Return a key that is equal for messages which differ at most in outer space, call ids and weights."""
    return tuple(
        (
            each.role,
            each.content.strip(),
            each.reasoning.strip(),
            tuple((call.name, call.arguments) for call in each.calls),
            tuple(image.source for image in each.images),
        )
        for each in messages
    )


def compare_replies(prompt: Conversation, judged: Judged, notes: Notes) -> Feedback:
    """Pair each reply with every one that has a lower rating. The best comes first."""
    usable: list[tuple[Reply, float]] = []
    faults: list[Drop] = []
    for reply, rating in sorted(zip(*judged, strict=True), key=lambda each: -each[1]):
        if fault := find_fault(reply):
            faults.append(fault)
        else:
            usable.append((reply, rating))
    comparisons: list[Comparison] = []
    skipped: list[Drop] = []
    keys = [identify_messages(reply) for reply, _ in usable]
    for better, worse in combinations(range(len(usable)), 2):
        if keys[better] == keys[worse]:
            skipped.append(Drop(EQUAL_REPLIES, "the chosen and the rejected reply are the same"))
        elif usable[better][1] == usable[worse][1]:
            skipped.append(Drop(TIE, "its replies have the same rating"))
        else:
            comparisons.append((better, worse))
    if not comparisons:
        raise (skipped or faults)[0]
    notes.update(f"rated replies left out: {drop.reason}" for drop in faults)
    notes.update(f"pairs of rated replies left out: {drop.reason}" for drop in skipped)
    return Feedback([append_reply(prompt, reply) for reply, _ in usable], len(prompt.messages), comparisons)


def find_fault(reply: Reply) -> Drop | None:
    """Return why a reply cannot be trained, as a chat's could not."""
    if not (reply and (reply[0].content.strip() or reply[0].reasoning.strip() or reply[0].calls)):
        return Drop("empty reply", "it has a reply without text")
    if not reply[0].is_trained:
        return Drop(logs.CUT_OFF, "a limit, a filter or an error ended a reply, or its weight is 0")
    return None


def append_reply(prompt: Conversation, reply: Reply) -> Conversation:
    return Conversation([*map(structs.replace, prompt.messages), *reply], prompt.tools, prompt.only_last)
