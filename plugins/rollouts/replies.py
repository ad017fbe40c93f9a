"""Parses what a sampler recorded of one reply: its advantage, step, tokens and logprobs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from headrace.plugin import Invalid
from headrace.plugins.chat.signals import ID_KEYS, LOGPROB_KEYS, SAMPLING_KEYS, STEP_KEYS, read_cut_off
from headrace.plugins.raw import RawObject
from headrace.plugins.rollouts.records import Reply
from headrace.plugins.values import parse_number

_TOKEN_ID_PATTERN = re.compile(rb"token_id:(\d{1,9})")
"""How vLLM writes a token under `return_tokens_as_token_ids`."""
_MISSING_LOGPROB = -9999.0
"""What OpenAI's API and vLLM write where they have no logprob."""


class _TokenLogprob(msgspec.Struct):
    """One entry of OpenAI's logprobs object."""

    token: str
    logprob: float | None = None
    byte_values: list[int] | None = msgspec.field(default=None, name="bytes")


def clamp_step(step: float | None) -> int | None:
    """Return a step as an integer from 0 to 2**31, or None if there is none."""
    return None if step is None else int(min(max(step, 0), 2**31))


def parse_reply(levels: Sequence[RawObject], location: str, record_step: object) -> Reply:
    """Pop the `SAMPLING_KEYS` of a raw message, and of its choice and its call. The outermost wins.

    `location` names it in errors. `record_step` is the whole record's `step`, for a reply that has none.
    """
    raw: dict[str, Any] = {}
    is_truncated = False
    for level in levels:
        is_truncated |= bool(read_cut_off(level))
        if isinstance(level.get("logprobs"), dict):  # OpenAI's logprobs object
            owner = level.pop_object("logprobs")
            owner.discard_empty("content", "refusal")
            key = owner.find(("content", "refusal")) or "content"
            raw["logprobs"] = _pop_logprobs(owner, key) or []
        for key in SAMPLING_KEYS.intersection(level):
            value = _pop_logprobs(level, key) if key in LOGPROB_KEYS else level.pop(key)
            if value is not None:
                raw[key] = value
    if record_step is None and not raw:
        return Reply(is_truncated=is_truncated)
    advantage, score = (
        parse_number(raw.get(key), f"the {key} of {location}") for key in ("advantage", "score")
    )
    reply_step = _first_value(raw, STEP_KEYS)
    step = parse_number(record_step if reply_step is None else reply_step, f"the step of {location}")
    reply = Reply(
        advantage=score if advantage is None else advantage,
        step=clamp_step(step),
        is_truncated=is_truncated,
    )
    try:
        _parse_tokens(reply, raw)
    except (msgspec.ValidationError, ValueError) as error:
        raise Invalid("malformed tokens or logprobs", f"{location}: {error}") from None
    return reply


def _pop_logprobs(owner: RawObject, key: str) -> Any:
    entries = owner.pop(key, None)
    if isinstance(entries, list) and entries and isinstance(entries[0], dict):
        objects = (entry for entry in entries if isinstance(entry, dict))
        owner.track_items(objects, key, "[]", ("token", "logprob", "bytes", "top_logprobs"))
    return entries


def _parse_tokens(reply: Reply, raw: Mapping[str, Any]) -> None:
    """Set the reply's `ids`, `tokens` and `logprobs`. Raise `ValueError` if they are inconsistent."""
    reply.ids = msgspec.convert(_first_value(raw, ID_KEYS) or [], list[int])
    reply.tokens = [text.encode() for text in msgspec.convert(raw.get("tokens") or [], list[str])]
    entries = _first_value(raw, LOGPROB_KEYS) or []
    logprobs = []
    for entry in msgspec.convert(entries, list[float | _TokenLogprob | None]):
        if isinstance(entry, _TokenLogprob):
            if not raw.get("tokens"):
                reply.tokens.append(bytes(entry.byte_values or entry.token.encode()))
            logprob = entry.logprob
        else:
            logprob = entry
        logprobs.append(math.nan if logprob is None or logprob <= _MISSING_LOGPROB else logprob)
    reply.logprobs = logprobs

    id_matches = [match for token in reply.tokens if (match := _TOKEN_ID_PATTERN.fullmatch(token))]
    if id_matches and len(id_matches) == len(reply.tokens):
        reply.ids = reply.ids or [int(match[1]) for match in id_matches]
        reply.tokens = []
    lengths = {len(values) for values in (reply.ids, reply.tokens) if values}
    if len(lengths) > 1 or (logprobs and lengths != {len(logprobs)}):
        raise ValueError(
            f"it has {len(reply.ids)} ids, {len(reply.tokens)} tokens and {len(logprobs)} logprobs"
        )
    if any(logprob > 1e-3 for logprob in logprobs) or not all(
        0 <= token_id < 2**32 for token_id in reply.ids
    ):
        raise ValueError("a logprob is above 0, or an id is out of range")


def _first_value(raw: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of `keys` that is not null, or None."""
    return next((raw[key] for key in keys if raw.get(key) is not None), None)
