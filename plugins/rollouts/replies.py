"""Reads what a sampler recorded of one reply: its advantage, step, tokens and logprobs."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from headrace.plugin import Invalid
from headrace.plugins.fields import describe
from headrace.plugins.rollouts.records import Reply

_IDS = ("token_ids", "generation_token_ids")
_LOGPROBS = ("logprobs", "generation_log_probs")
_STEPS = ("step", "created_at_step")
SAMPLING_KEYS = ("advantage", "score", "tokens", "finish_reason", *_IDS, *_LOGPROBS, *_STEPS)

_ID_AS_TEXT = re.compile(rb"token_id:(\d{1,9})")
_UNKNOWN = -9999.0
"""What OpenAI's API and vLLM write where they have no logprob."""


class _Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    raw: list[int] | None = msgspec.field(default=None, name="bytes")


def number_of(value: object, what: str) -> float | None:
    """Null, NaN and an empty cell are missing, and never 0."""
    if value is None or value == "":
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if abs(number) > 1e30:
        raise Invalid(
            "not a number",
            f"{what} is {value[:20]!r}" if isinstance(value, str) else f"{what} is {describe(value)}",
        )
    return None if math.isnan(number) else number


def parse_reply(raw: Mapping[str, Any], where: str, records_step: object) -> Reply:
    if records_step is None and raw.keys().isdisjoint(SAMPLING_KEYS):
        return Reply()
    advantage, score = (number_of(raw.get(key), f"the {key} of {where}") for key in ("advantage", "score"))
    own_step = _first(raw, _STEPS)
    step = number_of(records_step if own_step is None else own_step, f"the step of {where}")
    reply = Reply(
        score if advantage is None else advantage,
        None if step is None else int(min(max(step, 0), 2**31)),
        cut_off=raw.get("finish_reason") == "length",
    )
    try:
        _add_tokens(reply, raw)
    except (msgspec.ValidationError, ValueError) as error:
        raise Invalid("malformed tokens or logprobs", f"{where}: {error}") from None
    return reply


def _add_tokens(reply: Reply, raw: Mapping[str, Any]) -> None:
    reply.ids = msgspec.convert(_first(raw, _IDS) or [], list[int])
    reply.pieces = [text.encode() for text in msgspec.convert(raw.get("tokens") or [], list[str])]
    given = _first(raw, _LOGPROBS) or []
    if isinstance(given, dict):
        given = given.get("content") or given.get("refusal") or []
    logprobs = []
    for each in msgspec.convert(given, list[float | _Token | None]):
        if isinstance(each, _Token):
            reply.pieces += [] if raw.get("tokens") else [bytes(each.raw or each.token.encode())]
            each = each.logprob
        logprobs.append(math.nan if each is None or each <= _UNKNOWN else each)
    reply.logprobs = logprobs

    numbered = [found for piece in reply.pieces if (found := _ID_AS_TEXT.fullmatch(piece))]
    if numbered and len(numbered) == len(reply.pieces):
        reply.ids, reply.pieces = reply.ids or [int(found[1]) for found in numbered], []
    sizes = {len(each) for each in (reply.ids, reply.pieces) if each}
    if len(sizes) > 1 or (logprobs and sizes != {len(logprobs)}):
        raise ValueError(
            f"it has {len(reply.ids)} ids, {len(reply.pieces)} tokens and {len(logprobs)} logprobs"
        )
    if any(each > 1e-3 for each in logprobs) or not all(0 <= each < 2**32 for each in reply.ids):
        raise ValueError("a logprob is above 0, or an id is out of range")


def _first(raw: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((raw[key] for key in keys if raw.get(key) is not None), None)
