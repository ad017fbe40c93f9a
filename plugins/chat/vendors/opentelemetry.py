"""Spans and events that follow OpenTelemetry's semantic conventions for generative AI."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from headrace.plugin import Drop, Invalid
from headrace.plugins.chat.content import MessageBuilder, PartReader
from headrace.plugins.chat.placeholders import read_image_source
from headrace.plugins.raw import RawObject
from headrace.strings.keys import snake_case_keys
from headrace.strings.literals import decode_cell

INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"
SYSTEM = "gen_ai.system_instructions"
TOOLS = "gen_ai.tool.definitions"

# An agent's span repeats the spans inside it without their tool calls, so it would teach made-up answers.
_MODEL_OPERATIONS = (None, "chat", "generate_content", "text_completion")
_BUNDLES = {"resource_spans": ("scope_spans", "spans"), "resource_logs": ("scope_logs", "log_records")}
BUNDLE_KEYS = frozenset({*_BUNDLES, "resourceSpans", "resourceLogs"})
# Earlier instrumentation, such as OpenLLMetry's, numbers flat attributes: `gen_ai.prompt.0.role`.
_NUMBERED = re.compile(r"(gen_ai\.prompt|gen_ai\.completion|llm\.request\.functions|tool_calls)\.(\d+)\.(.+)")
_PART_TYPES = ("text", "image", "image_url", "thinking", "tool_use", "tool_result")
_NUMBERED_LISTS = {"gen_ai.prompt": INPUT, "gen_ai.completion": OUTPUT, "llm.request.functions": TOOLS}


def unbundle(bundle: dict[str, Any]) -> list[object]:
    """Return the spans or events of an OTLP export, each with plain attributes and with its resource."""
    try:
        with _report_malformed():
            return list(
                _iter_members(
                    bundle,
                    "resource_spans" if "resource_spans" in snake_case_keys(bundle) else "resource_logs",
                )
            )
    except Invalid as error:
        return [error]


@contextmanager
def _report_malformed() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, LookupError, ValueError):
        raise Invalid("malformed span", "it is not in OTLP's JSON encoding") from None


def _iter_members(bundle: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
    def descend(parent: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
        others = dict(snake_case_keys(parent))
        return (others | child for child in others.pop(key, None) or ())

    scopes, members = _BUNDLES[key]
    for resource in descend(bundle, key):
        for scope in descend(resource, scopes):
            for member in descend(scope, members):
                yield _decode_attributes(member)


def _decode_attributes(owner: dict[str, Any]) -> dict[str, Any]:
    """Return an object with its list of typed attributes, and its resource's, as a dictionary."""
    decoded = dict(owner)
    if isinstance(owner.get("attributes"), list):
        decoded["attributes"] = _decode_value({"kvlistValue": {"values": owner["attributes"]}})
    if isinstance(owner.get("resource"), dict):
        decoded["resource"] = _decode_attributes(owner["resource"])
    return decoded


def _decode_value(typed: dict[str, Any]) -> Any:
    if not typed:
        return None
    kind, value = next(iter(snake_case_keys(typed).items()))
    if kind == "kvlist_value":
        return {pair["key"]: _decode_value(pair.get("value", {})) for pair in value.get("values", ())}
    if kind == "array_value":
        return list(map(_decode_value, value.get("values", ())))
    return int(value) if kind == "int_value" else value  # OTLP writes a 64-bit integer as text


def is_span(record: RawObject) -> bool:
    has_ids = not record.keys().isdisjoint(("span_id", "trace_id", "context")) and "text" not in record
    return INPUT in record or ("attributes" in record and (has_ids or "gen_ai." in str(record["attributes"])))


def open_attributes(span: RawObject) -> RawObject:
    """Return a span's attributes, with `INPUT` and `OUTPUT`. Raise `Drop` unless it is a call to a model."""
    if isinstance(span.get("attributes"), list):
        with _report_malformed():
            span.update(_decode_attributes(span))
    attributes = span if INPUT in span else span.pop_object("attributes")
    for name, items in _pop_numbered(attributes).items():
        attributes.setdefault(_NUMBERED_LISTS.get(name, name), items)
    operation = attributes.pop("gen_ai.operation.name", None)
    if operation not in _MODEL_OPERATIONS:
        raise Drop("span of no model call", f"its operation is {operation!r}")
    _check_succeeded(span, attributes)
    if not attributes.get(INPUT):
        raise Drop(
            "span without messages", f"it lacks `{INPUT}`, which instrumentation records only if told to"
        )
    return attributes


def _check_succeeded(span: RawObject, attributes: RawObject) -> None:
    """Raise `Drop` for a failed call, whose span may hold the start of a reply."""
    code = (
        span.pop_object("status").pop_first(("status_code", "code"))
        if isinstance(span.get("status"), dict)
        else None
    )
    error = attributes.pop("error.type", None)
    if error or code in (2, "ERROR", "STATUS_CODE_ERROR"):
        raise Drop("request failed", f"{error or 'its status is ERROR'!s:.200}")


def _decode_numbered(key: str, value: Any) -> Any:
    """Decode a numbered attribute that holds JSON: a tool's schema, or content that is a list of parts."""
    decoded = decode_cell(value) if key in ("parameters", "content") else value
    if key == "content" and not (
        isinstance(decoded, list)
        and decoded
        and all(
            isinstance(part, dict) and part.get("type") in _PART_TYPES and len(part) > 1 for part in decoded
        )
    ):
        return value
    return decoded


def _pop_numbered(attributes: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Pop the numbered attributes, and return them as lists of objects, by the name before the number."""
    numbered: dict[str, dict[int, dict[str, Any]]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, list(attributes))):
        name, number, key = match.groups()
        value = attributes.pop(match[0])
        numbered.setdefault(name, {}).setdefault(int(number), {})[key] = _decode_numbered(key, value)
    lists = {name: [items[number] for number in sorted(items)] for name, items in numbered.items()}
    for item in (item for items in lists.values() for item in items):
        item.update(_pop_numbered(item))
    return lists


def _read_tool_call_response(part: RawObject, builder: MessageBuilder) -> None:
    key = part.find(("response", "result")) or "response"
    builder.start_result(part.pop_text("id"), part.pop_text("name")).read_content(part, key)


def _read_media(part: RawObject, builder: MessageBuilder) -> None:
    if part.get("modality") != "image":
        raise builder.refuse(f"media of the modality {part.get('modality')!r}")
    builder.add_image(read_image_source(part))


PARTS: dict[str, PartReader] = {
    "tool_call_response": _read_tool_call_response,
    "blob": _read_media,
    "uri": _read_media,
}
