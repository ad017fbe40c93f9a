"""How `headrace init` tells a classification table, and which scorers suit the replies in some chats."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

import msgspec

from headrace.plugin import Guess, Peek
from headrace.plugin.reply import split_reasoning
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.guessing import LANGUAGE_LR, PROVENANCE_KEYS, are_recurring_labels, collect_keys
from headrace.strings.keys import snake_case_keys, to_snake_case

PROMPT_KEYS = (
    *("prompt", "question", "instruction", "query", "problem"),
    *("input", "user", "human", "request", "q"),
)
REPLY_KEYS = ("completion", "answer", "response", "output", "reply", "solution", "assistant", "target", "a")

_LABEL_KEYS = ("label_text", "label_name", "intent", "label", "labels", "class", "sentiment", "target")
_WEAK_LABEL_KEYS = ("category", "topic", "tag", "type")
"""Beside a long document, these are more often a note on where it came from than what is to be learnt."""
_MAX_SHORT_TEXT_CHARS = 2000
_MIN_TEXT_WORDS = 2
_MIN_SHARE = 0.9
"""The share of the replies that a scorer must suit."""
_FIXED_FORM_LR = 3 * LANGUAGE_LR
_FIXED_FORM_EPOCHS = 4
"""For labels, calls and JSON, where the model's prose does not matter."""
_FINAL_NUMBER = re.compile(r"(?:\A|####)\s*-?\$?\d[\d,]*(?:\.\d+)?\Z|\\boxed\{")


def guess_label_fields(peek: Peek) -> dict[str, str]:
    """Return the `fields` of a classification table, or {}. Its text is its longest column.

    The label column is known by its name, or else by being the only other one. Its values alone say little,
    because such a table is often sorted by them.
    """
    rows = [snake_case_keys(record) for record in peek.records if isinstance(record, dict)]
    keys = {to_snake_case(key): key for key in collect_keys(peek)}
    if len(keys) < 2:
        return {}
    texts = {key: [row[key] if isinstance(row.get(key), str) else "" for row in rows] for key in keys}
    candidates = [key for key in keys if key not in (*_LABEL_KEYS, *_WEAK_LABEL_KEYS)]
    text = max(candidates, key=lambda key: sum(map(len, texts[key])), default=None)
    if text is None:
        return {}
    names = list(_LABEL_KEYS)
    if fmean(map(len, texts[text])) <= _MAX_SHORT_TEXT_CHARS:
        names += _WEAK_LABEL_KEYS
        if len(keys) == 2 and fmean(len(each.split()) for each in texts[text]) >= _MIN_TEXT_WORDS:
            names += [key for key in keys if key not in (text, *PROVENANCE_KEYS)]
    for label in filter(keys.__contains__, names):
        values = [row[label] for row in rows if row.get(label) not in (None, "")]
        if all(isinstance(value, str | int) for value in values) and are_recurring_labels(
            list(map(str, values))
        ):
            return {"prompt": keys[text], "completion": keys[label]}
    return {}


def complete_guess(
    guess: Guess, conversations: Sequence[Conversation], labelled: dict[str, str] | None
) -> Guess:
    """Add the scorers and how to train. `labelled` has the `fields` of a classification table."""
    scorers = _guess_scorers(conversations)
    if labelled:
        remark = (
            f"it looks like a classification table, so the model learns to answer {labelled['prompt']!r} "
            f"with {labelled['completion']!r}. `--kind text` would train on the text alone. {guess.remark}"
        )
        labels = {chat.messages[-1].content.strip() for chat in conversations}
        doubts = [remark.strip()]
        if labelled["completion"] in labels:
            doubts.append("Its first row is taken for the header, but holds a label. Add a header above it.")
        if len({label.casefold() for label in labels}) < len(labels):
            doubts.append("Some labels differ only in letter case, and count as different labels.")
        guess = replace(guess, remark=" ".join(doubts))
    if scorers and scorers != ["number"]:
        return replace(guess, scorers=scorers, lr=_FIXED_FORM_LR, epochs=_FIXED_FORM_EPOCHS)
    return replace(guess, scorers=scorers, lr=LANGUAGE_LR)


def _guess_scorers(conversations: Sequence[Conversation]) -> list[str]:
    replies = [chat.messages[index] for chat in conversations for index in chat.reply_indices()]
    texts = [split_reasoning(reply.content)[1].strip() for reply in replies]

    def suits(is_suitable: Callable[[str], object]) -> bool:
        return sum(bool(is_suitable(text)) for text in texts) >= _MIN_SHARE * len(texts)

    if any(chat.tools for chat in conversations) or any(reply.calls for reply in replies):
        return ["tool_calls"]
    if suits(_is_json_object):
        return ["json"]
    if are_recurring_labels(texts):
        return ["exact_match"]
    return ["number"] if suits(_FINAL_NUMBER.search) else []


def _is_json_object(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(msgspec.json.decode(text), dict)
    return False
