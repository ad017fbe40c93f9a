"""Counts of what became of every record, and the reasons for which records were dropped."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

MAX_EXAMPLES = 5
"""The most dropped records that a message lists."""
MIN_INVALID_ALLOWED = 5
"""How many invalid records even the smallest source may have, unless `max_invalid` is 0."""

# The drop reasons of deduplication and decontamination. They are stored in manifests.
DUPLICATE = "duplicate"
NEAR_DUPLICATE = "near duplicate"
OVERLAPS_EXCLUDED = "overlaps excluded data"
OVERLAPS_HELD_OUT = "overlaps held-out data"

ONLY_SEARCHED = "document that is only searched"
NOT_CHOSEN = "left out by `where`"
ERASED = "erased"
PERSONAL_DATA = "personal data"
_UNPARSED_REASONS = (
    "invalid JSON",
    "malformed row",
    "not UTF-8",
    "not an object",
    NOT_CHOSEN,
    ERASED,
    PERSONAL_DATA,
)
"""The drop reasons of records whose keys the kind never looked at."""

HIDDEN = "hidden: "
"""The start of a note that only tells a later step what a part holds. No account has it."""

WITHOUT_KEYS = "records that have no keys for `fields` to map"
"""The note that counts MIDI files and a collection's queries, if the source has `fields`."""

VALIDATION = "held-out records in the validation split, which the gate does not judge on"
"""The note that counts them."""


class DropLine(Struct):
    """One dropped record, as a line of a manifest's `.drops.jsonl` file."""

    source: str
    """The name of the record's source."""
    record: str
    """The record's origin, such as `data.jsonl:12`."""
    reason: str
    detail: str
    invalid: bool
    """Whether it was dropped as `Invalid`, and so counts towards `max_invalid`."""

    def __str__(self) -> str:
        summary = f"{self.record}: {self.reason}"
        return f"{summary}: {self.detail}" if self.detail else summary


class Account(Struct):
    """The record counts of a source. They add up: read = kept + held out + all dropped."""

    read: int = 0
    kept: int = 0
    """The records in the training split."""
    held_out: int = 0
    dropped: dict[str, int] = {}
    """The number of dropped records, by reason."""
    notes: dict[str, int] = {}
    """How often each note was made. Notes report what was skipped or assumed, and are not part of the sum.
    Some of them count unread keys: see `headrace.shards.unread`."""

    def count_parsed(self) -> int:
        """Return how many records reached the kind as objects."""
        return self.read - sum(self.dropped.get(reason, 0) for reason in _UNPARSED_REASONS)

    def describe_round(self, number: int, noun: str) -> str:
        """Return the log line of a round, whose `number` counts from 0. `noun` names what was counted."""
        dropped = "".join(f", {count:,} {reason}" for reason, count in self.dropped.items())
        return f"Round {number + 1}: {self.kept:,} of {self.read:,} {noun} kept{dropped}."


def describe_missing_key(path: str, setting: str) -> str:
    """Return the note that counts the records without a path that a setting names."""
    return f"records without '{path}', which `{setting}` names"


def sum_accounts(accounts: Iterable[Account]) -> Account:
    """Add up the counts of several sources."""
    accounts = list(accounts)
    return Account(
        read=sum(account.read for account in accounts),
        kept=sum(account.kept for account in accounts),
        held_out=sum(account.held_out for account in accounts),
        dropped=dict(sum((Counter(account.dropped) for account in accounts), Counter[str]())),
        notes=dict(sum((Counter(account.notes) for account in accounts), Counter[str]())),
    )


def format_examples(examples: list[DropLine], total: int) -> str:
    """Format the first few of `total` drops as indented lines, to append to a message."""
    remainder = f"\n  and {total - len(examples):,} more" if total > len(examples) > 0 else ""
    return "".join(f"\n  {line}" for line in examples) + remainder
