"""Reads what says whether a reply is to be learnt: masks, weights, verdicts, and why generation stopped."""

from math import prod

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.fields import RawRecord
from headrace.plugins.raw import RawObject
from headrace.plugins.values import parse_bool, parse_flag

_WEIGHT_KEYS = ("weight", "loss_scale")  # OpenAI, Mistral and Together; ms-swift
_TRAIN_KEYS = ("train", "training", "loss", "step_loss_mask")  # Axolotl; ms-swift; slime
_MASKED_KEY = "masked"  # torchtune
_DETAIL_KEYS = ("train_detail", "training_detail", "reasoning_training_detail")  # Axolotl's character ranges
WEIGHT_KEYS = frozenset({*_WEIGHT_KEYS, *_TRAIN_KEYS, _MASKED_KEY, *_DETAIL_KEYS})

_REASON_KEYS = ("finish_reason", "stop_reason", "done_reason")
_TRUNCATED_KEYS = ("truncated", "is_truncated")
STOP_KEYS = frozenset({*_REASON_KEYS, *_TRUNCATED_KEYS, "status"})
_CUT_OFF = {
    *("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"),
    *("incomplete", "truncated", "interrupted", "in_progress", "abort", "aborted", "cancelled", "error"),
    *("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety", "recitation"),
    *("blocklist", "prohibited_content", "spii", "model_armor", "language", "other"),
    *("malformed_function_call", "malformed_model_output", "malformed_tool_use", "malformed_response"),
}
_CUT_OFF_STATUSES = ("incomplete", "truncated", "in_progress")
_FINISHED_STATUSES = ("completed", "finished_successfully", "success")

_VERDICTS = {
    **dict.fromkeys(
        ("up", "thumbs_up", "good", "yes", "like", "positive", "desirable", "\N{THUMBS UP SIGN}"), True
    ),
    **dict.fromkeys(("down", "thumbs_down", "bad", "no", "dislike", "negative", "undesirable"), False),
    **dict.fromkeys(("-1", "\N{THUMBS DOWN SIGN}"), False),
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
    if isinstance(value, str) and value.strip().replace(".", "", 1).isdecimal():
        value = float(value)
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise Invalid("bad weight", f"{where} has the weight {value!r}, not a number from 0 up")
    return float(value)


def read_cut_off(raw: RawObject) -> bool:
    """Pop why generation stopped, and return whether it was a limit, a filter or an error."""
    if STOP_KEYS.isdisjoint(raw):
        return False
    reasons = [str(raw.pop(key)).lower() for key in _REASON_KEYS if key in raw]
    flags = [parse_flag(raw.pop(key)) for key in _TRUNCATED_KEYS if parse_flag(raw.get(key)) is not None]
    status = raw.pop("status") if raw.get("status") in (*_CUT_OFF_STATUSES, *_FINISHED_STATUSES) else None
    return any(flags) or not _CUT_OFF.isdisjoint(reasons) or status in _CUT_OFF_STATUSES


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
            verdict = _VERDICTS.get(str(value).strip().lower(), parse_flag(value))
            if verdict is None:
                cause = f"its `{record.spell(key)}` is {value!r:.40}, and not true or false"
                raise Invalid("unknown verdict", f"{cause}. `where` keeps records by other values")
        if verdict is False:
            raise Drop("undesirable answer", f"its `{record.spell(key)}` is {str(value).lower()}")
        if verdict or value == "":
            del record[key]
        elif value in (0, "0"):
            notes["records with `label: 0`, trained; `fields: {label: label}` drops them"] += 1
