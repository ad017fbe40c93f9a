"""The account of records: read = kept + held out + dropped."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

MAX_EXAMPLES = 5
MIN_INVALID_ALLOWED = 5
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near duplicate"
OVERLAPS_EXCLUDED, OVERLAPS_HELD_OUT = "overlaps excluded data", "overlaps held-out data"


class DropLine(Struct):
    """One line of a manifest's file of drops."""

    source: str
    record: str
    reason: str
    detail: str
    invalid: bool

    def __str__(self) -> str:
        return f"{self.record}: {self.reason}" + (f": {self.detail}" if self.detail else "")


class Account(Struct):
    read: int = 0
    kept: int = 0
    held_out: int = 0
    dropped: dict[str, int] = {}
    notes: dict[str, int] = {}


def sum_accounts(accounts: Iterable[Account]) -> Account:
    accounts = list(accounts)
    return Account(
        read=sum(account.read for account in accounts),
        kept=sum(account.kept for account in accounts),
        held_out=sum(account.held_out for account in accounts),
        dropped=dict(sum((Counter(account.dropped) for account in accounts), Counter[str]())),
        notes=dict(sum((Counter(account.notes) for account in accounts), Counter[str]())),
    )


def format_examples(first: list[DropLine], count: int) -> str:
    """The first few of `count` drops, indented, for a message."""
    more = f"\n  and {count - len(first):,} more" if count > len(first) > 0 else ""
    return "".join(f"\n  {line}" for line in first) + more
