"""Parses feedback from any of its layouts: a pair, two replies and a verdict, rated replies, or a thumb."""

import os
from typing import Any

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat import logs
from headrace.plugins.chat.context import add_context, as_context
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.layouts import MESSAGE_KEYS
from headrace.plugins.chat.messages import (
    CUT_OFF,
    holds_messages,
    holds_one_message,
    mask_cut_off,
    parse_messages,
    read_message,
)
from headrace.plugins.chat.placeholders import attach_images
from headrace.plugins.chat.prompts import PROMPT_FIELDS, PROMPT_KEYS, parse_transcript, read_prompt
from headrace.plugins.chat.signals import read_cut_off
from headrace.plugins.fields import RawRecord
from headrace.plugins.preference.comparisons import (
    Judged,
    Reply,
    append_reply,
    compare_replies,
    find_fault,
    identify_messages,
)
from headrace.plugins.preference.records import (
    EQUAL_REPLIES,
    MAX_RATED_REPLIES,
    THUMB_NOTES,
    Comparison,
    Feedback,
)
from headrace.plugins.preference.verdicts import RATING_KEYS, ReplyKeys, read_rating, read_thumb, read_winner
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_keys, describe_value
from headrace.strings.literals import decode_cell

FIELDS = (
    *PROMPT_FIELDS,
    *("chosen", "rejected", "first", "second", "verdict", "replies", "ratings"),
    *("completion", "label", "rating"),
)
"""The names that a source's `fields` may map."""

_PAIR_KEYS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
_REPLY_KEYS = ("completion", "response", "output", "answer", "reply")
_TWO_REPLY_KEYS = (
    ReplyKeys(("first", "second"), ("1", "2")),
    *(
        ReplyKeys((f"{name}{separator}{first}", f"{name}{separator}{second}"), (first, second))
        for first, second in ("01", "12", "ab")
        for name in (*_REPLY_KEYS, "conversation")
        for separator in ("_", "")
    ),
)
_LIST_KEYS = ("replies", "responses", "completions", "answers", "generations")
_LIST_RATING_KEYS = ("ratings", "scores", "rewards")
_ADVICE = "Name its keys with `fields`, such as `fields: {prompt: question, chosen: good, rejected: bad}`"


def parse_record(record: RawRecord, notes: Notes) -> Feedback:
    """Return a raw record's feedback, or raise `Invalid` or `Drop`. It is not validated yet."""
    cut_off_before = notes[CUT_OFF]
    judged = _read_pair(record, notes) or _read_two_replies(record, notes) or _read_rated_list(record, notes)
    if judged is None:
        feedback = _parse_single(record, notes)
    else:
        prompt, replies = _split_off_prompt(record, judged.replies, notes)
        feedback = compare_replies(prompt, Judged(replies, judged.ratings), notes)
    notes[CUT_OFF] = cut_off_before  # such a reply is left out here, and is counted as that
    return feedback


# Replies


def _read_pair(record: RawRecord, notes: Notes) -> Judged | None:
    for keys in _PAIR_KEYS:
        if all(key in record for key in keys) and any(record[key] is not None for key in keys):
            return Judged([_read_reply(record, key, notes) for key in keys], [1, 0])
    return None


def _read_two_replies(record: RawRecord, notes: Notes) -> Judged | None:
    found = next((each for each in _TWO_REPLY_KEYS if all(key in record for key in each.keys)), None)
    if found is None or all(record[key] is None for key in found.keys):
        return None
    third = found.keys[1][:-1] + chr(ord(found.keys[1][-1]) + 1)
    if record.get(third) is not None:
        cause = f"it has a third reply, `{record.spell(third)}`. List them as `replies`, with `ratings`"
        raise Invalid("unknown layout", cause)
    winner = read_winner(record, found, notes)
    _join_listed_turns(record, found.keys)
    return Judged([_read_reply(record, found.keys[index], notes) for index in (winner, 1 - winner)], [1, 0])


def _join_listed_turns(record: RawRecord, keys: tuple[str, str]) -> None:
    """Make two conversations of a list of prompts and two lists of replies, as Chatbot Arena exports them."""
    prompts, *sides = columns = [decode_cell(record.get(key)) for key in ("prompt", *keys)]
    if not all(
        isinstance(column, list) and all(isinstance(text, str | None) for text in column) and column
        for column in columns
    ):
        return
    for key, replies in zip(keys, sides, strict=True):
        if len(replies) != len(prompts):
            cause = f"`{record.spell(key)}` lists {len(replies)} for {len(prompts)} prompts"
            raise Invalid("replies do not match", cause)
        record[key] = [
            {"role": role, "content": text or ""}
            for turn in zip(prompts, replies, strict=True)
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
    del record["prompt"]


def _read_rated_list(record: RawRecord, notes: Notes) -> Judged | None:
    """Read a list of objects that each have a reply and its rating, or one list of each."""
    key = record.find_mapped_first(_LIST_KEYS)
    if key is None:
        return None
    items = decode_cell(record.pop(key))
    if not isinstance(items, list):
        raise Invalid("replies are not a list", f"`{record.spell(key)}` is {describe_value(items)}")
    if len(items) > MAX_RATED_REPLIES:
        raise Invalid("too many replies", f"it has {len(items):,}, and the most is {MAX_RATED_REPLIES}")
    if ratings_key := record.find_mapped_first(_LIST_RATING_KEYS):
        ratings = decode_cell(record.pop(ratings_key))
        if not isinstance(ratings, list) or len(ratings) != len(items):
            raise Invalid(
                "ratings do not match", f"`{record.spell(ratings_key)}` is not a list of {len(items)}"
            )
        items = [{"reply": item, "rating": rating} for item, rating in zip(items, ratings, strict=True)]
    judged = Judged([], [])
    for number, item in enumerate(items, 1):
        reply, rating = _read_rated(record, key, item, number, notes)
        notes["replies without a rating, left out"] += rating is None
        if rating is not None:
            judged.replies.append(reply)
            judged.ratings.append(rating)
    if len(judged.replies) < 2:
        raise Drop("nothing to compare", "it has fewer than two rated replies")
    return judged


def _read_rated(
    record: RawRecord, key: str, item: Any, number: int, notes: Notes
) -> tuple[Reply, float | None]:
    owner = record.open(item if isinstance(item, dict) else {}, key, "[]")
    reply_key = next((name for name in (*_REPLY_KEYS, "text", "content") if name in owner), None)
    rating_key = next((name for name in (*RATING_KEYS, "rank") if name in owner), None)
    if not (reply_key and rating_key):
        found = describe_keys(item) if isinstance(item, dict) else f"it is {describe_value(item)}"
        raise Invalid(
            "unknown layout", f"reply {number} needs `text` and `rating`, or the record `ratings`; {found}"
        )
    if owner.get("role") == "assistant":
        del owner["role"]
    return _read_reply(owner, reply_key, notes), read_rating(owner, rating_key)


def _read_reply(owner: RawObject, key: str, notes: Notes) -> Reply:
    """Pop a text, a transcript, a message or a list of messages."""
    value = owner.get(key)
    if holds_one_message(value):
        return mask_cut_off(read_message(owner.pop_object(key), f"`{owner.spell(key)}`", notes), notes)
    if holds_messages(value):
        return parse_messages(owner, key, notes)
    if isinstance(value, bool):
        notes["replies that are true or false, read as that word"] += 1
        owner[key] = str(value).lower()
    text = owner.pop_text(key)
    return parse_transcript(text) or [Message("assistant", text)]


def _parse_single(record: RawRecord, notes: Notes) -> Feedback:
    """Parse one reply with a thumb or a rating. Without a key of its own, it is the last message."""
    thumb = read_thumb(record, notes)
    rating_key = None if thumb is not None else record.find_mapped_first(RATING_KEYS)
    if thumb is None and rating_key is None:
        raise Invalid("unknown layout", f"{record.describe()}. {_ADVICE}")
    rating = read_rating(record, rating_key) if rating_key else None
    if rating_key and rating is None:
        raise Drop("no feedback", "its thumb or rating is empty")
    key = record.find_mapped_first(_REPLY_KEYS) or record.find_mapped_first(MESSAGE_KEYS)
    if key is None:
        raise Invalid(
            "unknown layout",
            f"it has no reply; {record.describe()}. Name it with `fields: {{completion: KEY}}`",
        )
    reply = _read_reply(record, key, notes)
    if _is_whole(reply):
        end = max((index for index, each in enumerate(reply) if each.role == "assistant"), default=len(reply))
        prompt, reply = _take_prompt(record, reply[:end], notes), reply[end:]
    else:
        prompt = _complete_prompt(record, read_prompt(record, notes), notes)
    if cause := read_cut_off(record):
        raise Drop(logs.CUT_OFF, cause)
    if drop := find_fault(reply):
        raise drop
    if thumb is not None:
        notes[THUMB_NOTES[thumb]] += 1
    comparisons: list[Comparison] = [] if thumb is None else [(0, None) if thumb else (None, 0)]
    return Feedback([append_reply(prompt, reply)], len(prompt.messages), comparisons, rating)


# The prompt


def _is_whole(reply: Reply) -> bool:
    return bool(reply) and reply[0].role in ("system", "user")


def _split_off_prompt(
    record: RawRecord, replies: list[Reply], notes: Notes
) -> tuple[Conversation, list[Reply]]:
    """Return the prompt and what follows it. That of whole conversations is their common start."""
    if not any(map(_is_whole, replies)):
        if prompt := read_prompt(record, notes):
            return _complete_prompt(record, prompt, notes), replies
        replies = _split_texts(record, replies, notes)
    if not all(map(_is_whole, replies)):
        raise Invalid("prompts differ", "only some of its replies are whole conversations")
    length, shortest = 0, min(map(len, replies))
    while length < shortest and len({identify_messages([reply[length]]) for reply in replies}) == 1:
        length += 1
    if all(len(reply) == length for reply in replies):
        raise Drop(EQUAL_REPLIES, "its conversations are the same")
    if any(reply[length:] and reply[length].role != "assistant" for reply in replies):
        raise Invalid(
            "prompts differ", f"its conversations first differ in message {length + 1}, which is no reply"
        )
    return _take_prompt(record, replies[0][:length], notes), [reply[length:] for reply in replies]


def _split_texts(record: RawRecord, replies: list[Reply], notes: Notes) -> list[Reply]:
    """Make conversations of plain texts whose common words are the prompt, as in TRL's implicit layout."""
    texts = [reply[0].content if len(reply) == 1 else "" for reply in replies]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (they are no paths)
    start = common[: max(common.rfind(" "), common.rfind("\n"), 0)]
    has_other_text = any(isinstance(value, str) for value in record.values())  # which may be the prompt
    if not start.strip() or has_other_text:
        raise Invalid("no prompt", f"{record.describe()}. {_ADVICE}")
    notes["plain texts whose common start is taken for the prompt"] += 1
    return [[Message("user", start), Message("assistant", text[len(start) :].lstrip())] for text in texts]


def _take_prompt(record: RawRecord, messages: list[Message], notes: Notes) -> Conversation:
    """Return the start of a whole conversation as the prompt. A key that only repeats a turn is read too."""
    for key in PROMPT_KEYS:
        if isinstance(record.get(key), str) and any(
            each.content.strip() == record[key].strip() for each in messages
        ):
            del record[key]
    return _complete_prompt(record, Conversation(as_context(messages)), notes)


def _complete_prompt(record: RawRecord, prompt: Conversation | None, notes: Notes) -> Conversation:
    """Add the record's images, system prompt and tools."""
    if prompt is None:
        raise Invalid("no prompt", f"{record.describe()}. {_ADVICE}")
    attach_images(prompt.messages, record)
    add_context(prompt, record, notes)
    return prompt
