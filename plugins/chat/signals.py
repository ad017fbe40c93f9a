"""Reads what says whether a reply is to be learnt: masks, weights, verdicts, and why generation stopped."""

import re
from contextlib import suppress
from math import prod

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import RawRecord
from headrace.plugins.raw import RawObject
from headrace.plugins.values import parse_bool, parse_flag
from headrace.strings.literals import to_float

_WEIGHT_KEYS = ("weight", "loss_scale")  # OpenAI, Mistral and Together; ms-swift
_TRAIN_KEYS = ("train", "training", "loss", "step_loss_mask")  # Axolotl; ms-swift; slime
_MASKED_KEY = "masked"  # torchtune
_DETAIL_KEYS = ("train_detail", "training_detail", "reasoning_training_detail")  # Axolotl's character ranges
WEIGHT_KEYS = frozenset({*_WEIGHT_KEYS, *_TRAIN_KEYS, _MASKED_KEY, *_DETAIL_KEYS})

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")

ID_KEYS = ("token_ids", "generation_token_ids")
LOGPROB_KEYS = ("logprobs", "generation_log_probs")
STEP_KEYS = ("step", "created_at_step")
SAMPLING_KEYS = frozenset({"advantage", "score", "tokens", *ID_KEYS, *LOGPROB_KEYS, *STEP_KEYS})
"""What a sampler records of a reply, which rollouts read."""

_REASON_KEYS = ("finish_reason", "stop_reason", "done_reason")
_TRUNCATED_KEYS = ("truncated", "is_truncated")
STOP_KEYS = frozenset({*_REASON_KEYS, *_TRUNCATED_KEYS, "status"})
_CUT_OFF = {
    *("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"),
    *("incomplete", "truncated", "interrupted", "in_progress", "abort", "aborted", "cancelled", "error"),
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety", "recitation"),
    *("blocklist", "prohibited_content", "spii", "model_armor", "language", "other"),
    *("malformed_function_call", "malformed_model_output", "malformed_tool_use", "malformed_response"),
    *("pause_turn", "unexpected_tool_call", "too_many_tool_calls", "image_safety", "timeout", "failed"),
    "insufficient_system_resource",
}
_FINISHED = {
    *("", "none", "stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"),
    *("tool_calls", "tool_call", "tool_use", "function_call", "finish_reason_unspecified"),
}
_CUT_OFF_STATUSES = {"incomplete", "truncated", "in_progress"}
_FINISHED_STATUSES = {"completed", "finished_successfully", "success"}

_VERDICTS = {
    **dict.fromkeys(
        ("up", "thumbs_up", "good", "yes", "like", "positive", "desirable", "\N{THUMBS UP SIGN}"), True
    ),
    **dict.fromkeys(("down", "thumbs_down", "bad", "no", "dislike", "negative", "undesirable"), False),
    "+1": True,
    **dict.fromkeys(("-1", "-1.0", "\N{THUMBS DOWN SIGN}"), False),
}


def read_weight(raw: RawObject, where: str) -> float | None:
    """Pop the masks and weights of a message or part, and return its loss weight. None if it has neither."""
    if WEIGHT_KEYS.isdisjoint(raw):
        return None
    factors = [parse_weight(raw.pop(key), where) for key in _WEIGHT_KEYS if raw.find([key])]
    for key in (*_TRAIN_KEYS, _MASKED_KEY):
        if raw.find([key]) and (flag := parse_flag(raw[key])) is not None:  # a `loss` of 0.7 is no mask
            factors.append(float(flag != (key == _MASKED_KEY)))
            del raw[key]
    for key in _DETAIL_KEYS:
        if raw.pop(key, None):
            raise Invalid("bad weight", f"{where} masks some characters with `{key}`. Mask whole replies")
    return prod(factors) if factors else None


def parse_weight(value: object, where: str) -> float:
    """Return a loss weight. A table's cell may hold it as text."""
    with suppress(ValueError):
        value = to_float(value) if isinstance(value, str) else value
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise Invalid("bad weight", f"{where} has the weight {value!r}, not a number from 0 up")
    return float(value)


def read_cut_off(raw: RawObject) -> str:
    """Pop why generation stopped. Describe it if it was a limit, a filter or an error, and else return "".

    A reason that is not known to mean either stays unread.
    """
    if STOP_KEYS.isdisjoint(raw):
        return ""
    cause = ""
    for key in [key for key in raw if key in STOP_KEYS]:
        value = raw[key]
        if key in _TRUNCATED_KEYS:
            is_cut_off = parse_flag(value)
        else:
            bad, good = (_CUT_OFF_STATUSES, _FINISHED_STATUSES) if key == "status" else (_CUT_OFF, _FINISHED)
            word = str(value).lower()
            is_cut_off = word in bad or (False if word in good else None)
        if is_cut_off is not None:
            del raw[key]
        if is_cut_off:
            cause = f"its `{raw.spell(key)}` is {value!r}"
    return cause


def parse_thumb(value: object) -> bool | None:
    """Return whether a value calls a reply desirable, or None if it is no known verdict."""
    return _VERDICTS.get(
        re.sub(r"(?<=s)[ -]?(?=up|down)", "_", str(value).strip().lower()), parse_flag(value)
    )


def check_verdict(record: RawRecord, notes: Notes) -> None:
    """Drop a record whose answer is marked as undesirable.

    A `label` other than true and false may be a class, so it is a verdict only if `fields` maps it.
    """
    for key in ("kto_tag", "label"):
        if not record.find([key]):
            continue
        value = record[key]
        verdict = parse_bool(value)
        if verdict is None and (key == "kto_tag" or key in record.fields) and value != "":
            verdict = parse_thumb(value)
            if verdict is None:
                cause = f"its `{record.spell(key)}` is {value!r:.40}, and not true or false"
                raise Invalid("unknown verdict", f"{cause}. `where` keeps records by other values")
        if verdict is False:
            raise Drop("undesirable answer", f"its `{record.spell(key)}` is {str(value).lower()}")
        if verdict or value == "":
            del record[key]
        elif value in (0, "0"):
            notes["records with `label: 0`, trained; `fields: {label: label}` drops them"] += 1
