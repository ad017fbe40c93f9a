"""The saved replies of an evaluation, and those that differ between a run's model and the one before it."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

import msgspec

from headrace.store.paths import StorePath, write_file
from headrace.store.versions import Versioned, read_versioned

FORMAT = 1
"""The version of the lines of replies.jsonl."""

REPLIES_FILE = "replies.jsonl"
_CHANGES_FILE = "changes.json"
_MAX_CHANGES_KEPT = 25


class ReplyLine(TypedDict):
    """One line of replies.jsonl. Release 0.1.0 wrote `format`, `source`, `messages`, `reply` and `reward`."""

    format: int
    source: str
    record: str
    """The record's id."""
    example: str
    """A name for the prompt and its reference, which is the same for all models."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    reference: dict[str, Any] | None
    """The reply in the data, with the keys of `parsed`."""
    reply: str
    """The text as it was generated."""
    parsed: dict[str, Any]
    """The reply's `content`, and if it has them `reasoning`, `tool_calls`, `error` and `truncated`."""
    scores: dict[str, float]
    reasons: dict[str, str]
    reward: NotRequired[float]


class Changes(Versioned):
    """The content of a run's changes.json: the held-out replies whose scores differ from another model's."""

    against: str
    """The other model: "current" or "base"."""
    compared: int
    broken_count: int
    fixed_count: int
    broken: list[tuple[ReplyLine, ReplyLine]]
    """The other model's line and the new one's, for the replies on which a score has fallen furthest."""
    fixed: list[tuple[ReplyLine, ReplyLine]]
    """The same, where a score has risen and none has fallen."""


def read_replies(evaluation: StorePath) -> list[ReplyLine]:
    """Return the replies in an evaluation's folder. Those of release 0.1.0 are left out: they have no id."""
    path = evaluation / REPLIES_FILE
    lines = map(json.loads, path.read_bytes().splitlines() if path.exists() else ())
    return [line for line in lines if "example" in line]


def find_changes(
    against: str, old: Sequence[ReplyLine], new: Sequence[ReplyLine], is_compared: Callable[[str], bool]
) -> Changes:
    """Pair the replies of two models, on the records whose id `is_compared` accepts."""
    old_lines = {(line["source"], line["example"]): line for line in old}
    pairs = [
        (old_lines[line["source"], line["example"]], line)
        for line in new
        if (line["source"], line["example"]) in old_lines and is_compared(line["record"])
    ]
    broken = sorted((pair for pair in pairs if _find_change(pair) < 0), key=_find_change)
    fixed = sorted((pair for pair in pairs if _find_change(pair) > 0), key=_find_change, reverse=True)
    return Changes(
        against, len(pairs), len(broken), len(fixed), broken[:_MAX_CHANGES_KEPT], fixed[:_MAX_CHANGES_KEPT]
    )


def save_changes(run_folder: StorePath, changes: Changes) -> None:
    write_file(run_folder / _CHANGES_FILE, msgspec.json.encode(changes), durable=True)


def load_changes(run_folder: StorePath) -> Changes | None:
    path = run_folder / _CHANGES_FILE
    return read_versioned(path, Changes) if path.exists() else None


def _find_change(pair: tuple[ReplyLine, ReplyLine]) -> float:
    """Return the largest fall of any scorer's main score, or if there is none the largest rise."""
    old, new = (line["scores"] for line in pair)
    changes = [new[name] - old[name] for name in new if name in old and "/" not in name] or [0]
    return min(changes) if min(changes) < 0 else max(changes)
