"""Reads what a record says of its replies: a verdict between two, a rating, or a thumb."""

import re
from collections import Counter
from typing import NamedTuple

from headrace.errors import JobError
from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.signals import parse_thumb
from headrace.plugins.fields import RawRecord
from headrace.plugins.preference.records import TIE
from headrace.plugins.raw import RawObject
from headrace.plugins.values import parse_flag, parse_number
from headrace.shards.accounting import Account
from headrace.strings.literals import decode_cell

THUMB_KEYS = ("label", "kto_tag", "thumbs", "thumb", "feedback", "vote")
RATING_KEYS = ("rating", "score", "overall_score", "reward", "helpfulness")

_VERDICT_KEYS = (
    "verdict",
    "winner",
    "preference",
    "preferred",
    "better",
    "better_response_id",
    "choice",
    "chosen",
    "label",
    "votes",
)
_VOTE_KEY = re.compile(r"(annotator|rater|judge|vote)_?\d+")
_VERDICT_PREFIX = re.compile(r"^(model|response|answer|completion|output|reply|option)[ _-]?")
_TIES = {
    "tie",
    "tie (bothbad)",
    "draw",
    "equal",
    "same",
    "both",
    "neither",
    "both bad",
    "both_bad",
    "bothbad",
}
_POSITIONS = {"first": 0, "left": 0, "a": 0, "second": 1, "right": 1, "b": 1}
_WINNER_NOTES = ("verdicts for the first reply", "verdicts for the second reply")
_ZERO_NOTE = "votes of 0, read as a tie"
_MIN_ZEROS_TO_DOUBT = 3
_NEGATIVE_NOTE = "verdicts below 0"
_DOWN_NOTES = {"0": "thumbs of 0, read as down", "-1": "thumbs of -1, read as down"}


class ReplyKeys(NamedTuple):
    """The keys of a record's two replies, and the ends by which a verdict names them, such as `a` and `b`."""

    keys: tuple[str, str]
    suffixes: tuple[str, str]


def read_winner(record: RawRecord, replies: ReplyKeys, notes: Notes) -> int:
    """Pop the verdict on two replies, and return the position of the better. Raise `Drop` for a tie.

    Of several votes, the commonest counts.
    """
    votes = _read_votes(record, replies, notes)
    if not votes:
        raise Drop("no verdict", "its verdict is empty")
    counts = Counter(votes)
    notes["pairs whose votes differ, decided by the majority"] += len(counts) > 1
    winner = counts.most_common(1)[0][0]
    if winner is None or list(counts.values()).count(counts[winner]) > 1:
        raise Drop(TIE, "its verdict prefers neither reply")
    notes[_WINNER_NOTES[winner]] += 1
    return winner


def check_verdicts(account: Account) -> None:
    """Raise `JobError` if a source's numbers seem to be on another scale than the one they were read on."""
    if all(note in account.notes for note in _DOWN_NOTES.values()):
        raise JobError(
            "its thumbs have both -1 and 0, so 0 may mean no opinion and not down. Leave those records out "
            "with `where`, or write the thumbs as `up` and `down`."
        )
    if _NEGATIVE_NOTE in account.notes:
        raise JobError(
            "it has verdicts below 0, so 1 and 2 may be points on a scale and not name a reply. Write them "
            "as `first`, `second` and `tie`."
        )
    if account.notes.get(_ZERO_NOTE, 0) >= _MIN_ZEROS_TO_DOUBT and _WINNER_NOTES[1] not in account.notes:
        raise JobError(
            "its verdicts are 0 or 1, and never 2, so 0 may mean the first reply and not a tie. Write them "
            "as `first`, `second` and `tie`."
        )


def read_thumb(record: RawRecord, notes: Notes) -> bool | None:
    """Pop whether a single reply is desirable, or return None if the record has a rating or nothing."""
    has_key = not record.keys().isdisjoint((*THUMB_KEYS, *RATING_KEYS))
    record_keys = [key for key in (*THUMB_KEYS, *RATING_KEYS) if record.get(key) == ""]
    record.discard(*record_keys)
    key = record.find_mapped_first((*THUMB_KEYS, *RATING_KEYS))
    if key is None:
        if has_key:
            raise Drop("no feedback", "its thumb or rating is empty")
        return None
    value, thumb = record[key], parse_thumb(record[key])
    if key in RATING_KEYS and (thumb is None or str(value).strip().lstrip("+-")[:1].isdigit()):
        return None
    if thumb is None:
        cause = f"its `{record.spell(key)}` is {value!r:.40}, and not up or down"
        raise Invalid(
            "unknown verdict", f"{cause}. For a rating, set `fields: {{rating: {record.spell(key)}}}`"
        )
    if note := _DOWN_NOTES.get(str(record.pop(key)).strip().removesuffix(".0")):
        notes[note] += 1
    return thumb


def read_rating(owner: RawObject, key: str) -> float | None:
    """Pop a rating, of which the higher is the better. A rank is turned into one."""
    value = owner.pop(key)
    rating = parse_number(parse_flag(value) if isinstance(value, bool) else value, f"`{owner.spell(key)}`")
    return -rating if key == "rank" and rating is not None else rating


def _read_votes(record: RawRecord, replies: ReplyKeys, notes: Notes) -> list[int | None]:
    """Return the position that each vote prefers, or None for a tie."""
    has_key = not record.keys().isdisjoint(_VERDICT_KEYS)
    key = record.find_mapped_first(_VERDICT_KEYS)
    if keys := [key] if key else list(filter(_VOTE_KEY.fullmatch, record)):
        values = [(name, decode_cell(record.pop(name))) for name in keys]
        return [
            _parse_vote(vote, record, name, replies, notes)
            for name, value in values
            for vote in (value if isinstance(value, list) else [value])
            if vote not in (None, "")
        ]
    for name in ("winner_model", "winner", *RATING_KEYS):  # a flag or a rating for each reply
        for separator in ("_", ""):
            keys = [f"{name}{separator}{suffix}" for suffix in replies.suffixes]
            if all(key in record for key in keys):
                first, second = (read_rating(record, key) for key in keys)
                record.discard("winner_tie")
                if first is None or second is None:
                    return []
                return [None if first == second else int(second > first)]
    if has_key:
        return []
    raise Invalid(
        "unknown layout",
        f"it has two replies and no verdict; {record.describe()}. Name it with `fields: {{verdict: KEY}}`",
    )


def _parse_vote(value: object, record: RawRecord, key: str, replies: ReplyKeys, notes: Notes) -> int | None:
    text = str(value).strip().lower().removesuffix(".0")
    names = [record.spell(each).lower() for each in replies.keys]
    if text in names:
        return names.index(text)
    word = _VERDICT_PREFIX.sub("", text)
    numbers = ("0", "1") if replies.suffixes == ("0", "1") else ("1", "2")
    if word in numbers:
        return numbers.index(word)
    if word in _POSITIONS:
        return _POSITIONS[word]
    # Unless the replies are numbered from 1, a verdict of 0 could as well name the first.
    if word in _TIES or (word == "0" and names[0].endswith("1")):
        notes[_ZERO_NOTE] += word == "0"
        return None
    if re.fullmatch(r"-\d+", text):
        notes[_NEGATIVE_NOTE] += 1
        return None
    cause = f"its `{record.spell(key)}` is {value!r:.40}"
    raise Invalid(
        "unknown verdict", f"{cause}, and not {numbers[0]}, {numbers[1]}, a, b, first, second or tie"
    )
