"""Parses a line of a production log, which has a request and its response in any vendor's format."""

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.content import join_texts
from headrace.plugins.chat.context import add_context, as_context, build_conversation
from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.chat.messages import (
    Parsed,
    holds_one_message,
    mask_cut_off,
    parse_messages,
    read_message,
    read_messages,
)
from headrace.plugins.chat.signals import read_cut_off
from headrace.plugins.chat.vendors import opentelemetry
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_keys
from headrace.strings.keys import snake_case_keys
from headrace.strings.literals import decode_cell

LOGGED = "logged requests, trained on their response"
"""The note that counts them. `repeats.py` reads it from parts."""
CUT_OFF = "reply was cut off"
"""The drop reason."""

FURTHER_CHOICES = "further choices of a response, left out"

_PAIRS = {
    "request": "response",  # most logs, and Gemini's batches
    "request_body": "response_body",
    "body": "response",  # OpenAI's batches
    "params": "result",  # Anthropic's batches
    "model_input": "model_output",  # Bedrock's batches
    "input": "output",  # Bedrock's invocation log
    "inputs": "outputs",  # LangSmith's runs
    "responses_create_params": "response",  # NeMo Gym
}
"""By the key of a request, the key of its response."""
REQUEST_KEYS = frozenset(_PAIRS)
_BODY_KEYS = ("body", "input_body_json", "output_body_json")
_INPUT_KEYS = ("messages", "contents", opentelemetry.INPUT, "input", "prompt")
_RESPONSE_KEYS = frozenset({"choices", "candidates", "generations", "prompt_feedback", *_BODY_KEYS})
_ENVELOPE_KEYS = frozenset({"object", "model", "usage", "type", "stop_reason", "status_code", "error"})


def find_request(record: RawObject) -> str | None:
    """Return the key of a logged request, or None if the record is no line of a log."""
    for key in _PAIRS:
        request = decode_cell(record.get(key))
        if isinstance(request, dict) and snake_case_keys(request).keys() & {*_INPUT_KEYS, *_BODY_KEYS}:
            return key
    return None


def pop_response(record: RawObject, key: str) -> RawObject:
    """Pop a response, or the text of its reply, which may be JSON too. Raise `Drop` if there is neither."""
    _check_succeeded(record)
    if key not in record:
        advice = "A batch's input and output files must be JSON Lines in one source, such as their folder"
        raise Drop("request without a response", f"it lacks `{key}`. {advice}")
    value = record[key]
    if not value:
        raise Drop("request without a response", f"its `{record.spell(key)}` is empty")
    decoded = decode_cell(value)
    keys = snake_case_keys(decoded).keys() if isinstance(decoded, dict) else set()
    has_reply = keys & {"output", "message", "content", "error"}
    if holds_one_message(value) or keys & _RESPONSE_KEYS or (has_reply and keys & _ENVELOPE_KEYS):
        return record.pop_object(key)
    return record.open({"role": "assistant", "content": record.pop(key)}, key)


def parse_request(request: RawObject, notes: Notes) -> Conversation:
    """Parse the body of a request to any vendor's API. Its replies are context."""
    key = request.find(_INPUT_KEYS)
    if key is None:
        raise Invalid("unknown layout", f"its request holds no messages: {describe_keys(request.source)}")
    if isinstance(request[key], str) and key in ("input", "prompt", "contents"):
        messages = [Message("user", request.pop(key))]
    else:
        messages = as_context(parse_messages(request, key, notes))
    if instructions := request.pop_text("instructions"):  # the Responses API puts them before any others
        messages.insert(0, Message("system", instructions))
    for key in ("previous_response_id", "conversation"):
        if request.get(key):
            raise Drop("history is not in the log", f"the request names a `{key}` in its place")
    conversation = build_conversation(messages, request, notes)
    if isinstance(request.get("config"), dict):  # the arguments of Gemini's SDK
        add_context(conversation, request.pop_object("config"), notes)
    return conversation


def add_response(request: Conversation, response: RawObject, notes: Notes) -> Conversation:
    """Complete a logged request. Its own replies were trained with the earlier lines of the log."""
    messages, reply = as_context(request.messages), _read_reply(response, notes)
    if len(reply) > len(messages) and all(
        (asked.role, asked.content) == (repeated.role, repeated.content)
        for asked, repeated in zip(messages, reply, strict=False)
    ):  # a LangGraph run returns its input too
        del reply[: len(messages)]
    elif reply and messages and messages[-1].role == "assistant" and not messages[-1].calls:
        notes["replies joined to the prefill in their request"] += 1
        reply[0].content = messages.pop().content + reply[0].content
    messages += reply
    notes[LOGGED] += 1
    return request


def parse_log(record: RawObject, notes: Notes) -> Conversation:
    """Parse a record in which `find_request` has found a request."""
    key = find_request(record) or "request"
    record.discard("custom_id", "key", "method", "url", "record_id")
    request, response = _open_body(record.pop_object(key)), pop_response(record, _PAIRS[key])
    return add_response(parse_request(request, notes), response, notes)


def parse_span(record: RawObject, notes: Notes) -> Conversation:
    """Parse an OpenTelemetry span, whose attributes hold a request and its response."""
    attributes = opentelemetry.open_attributes(record)
    for key in (opentelemetry.SYSTEM, opentelemetry.OUTPUT):
        attributes[key] = decode_cell(attributes.get(key))
    choices = attributes.pop_objects(opentelemetry.OUTPUT)
    if not choices:
        raise Drop("request without a response", f"it lacks `{opentelemetry.OUTPUT}`")
    while len(choices) > 1 and choices[0].get("role") == "thinking":  # OpenLLMetry's entry for reasoning
        thought = choices.pop(0)
        choices[0]["reasoning"] = join_texts(thought.pop_text("reasoning"), thought.pop_text("content"))
        thought.discard("role", "finish_reason")
    for choice in choices[1:]:
        choice.clear()
    notes[FURTHER_CHOICES] += len(choices) - 1
    reasons = decode_cell(attributes.pop("gen_ai.response.finish_reasons", None))
    if isinstance(reasons, list) and reasons:
        choices[0].setdefault("finish_reason", reasons[0])
    return add_response(parse_request(attributes, notes), choices[0], notes)


def _read_reply(response: RawObject, notes: Notes) -> list[Message]:
    """Read the reply in a response. Raise `Drop` if it has none, or if it was cut off."""
    _check_succeeded(response)
    response = _open_body(response)
    _check_succeeded(response)
    response.discard("object")
    response.discard_empty("incomplete_details", "stop_sequence")
    _check_finished(response)
    if key := response.find(("choices", "candidates", "generations")):
        choices, suffix = decode_cell(response.pop(key)), "[]"
        if isinstance(choices, list) and choices and isinstance(choices[0], list):  # LangChain's batch of one
            choices, suffix = choices[0], "[][]"
        if not (isinstance(choices, list) and choices and isinstance(choices[0], dict)):
            raise Drop("request failed", f"its response has no `{key}`")
        notes[FURTHER_CHOICES] += len(choices) - 1
        response = response.open(choices[0], key, suffix)
        if key == "generations":
            _check_finished(response.pop_object("generation_info"))
            response.discard("type", *["text"] * ("message" in response))  # a copy of the message's text
        response.discard("index")
        response.discard_empty("logprobs")
        _check_finished(response)
        if isinstance(response.get("content"), dict):  # Gemini
            response["message"] = response.pop_object("content")
    return mask_cut_off(_read_output(response, notes), notes)


def _read_output(response: RawObject, notes: Notes) -> list[Parsed]:
    for key in ("output", "messages"):  # OpenAI's Responses API, and LangGraph
        if isinstance(response.get(key), list):
            return read_messages(response, key, notes)
    for key in ("output", "message"):  # Bedrock has both, one within the other
        if isinstance(value := response.get(key), dict):
            del response[key]
            response = response.open(value, key)
            _check_finished(response)
    if "prompt_feedback" in response:
        raise Drop("request failed", "its prompt was blocked")
    if response.keys().isdisjoint(("role", "content", "parts", "text", "type")):
        raise Invalid("unknown layout", f"its response holds no reply: {describe_keys(response.source)}")
    if response.get("type") == "message":
        response.discard("type")
    if "type" not in response:
        response.setdefault("role", "assistant")
    return read_message(response, "the response", notes)


def _open_body(envelope: RawObject) -> RawObject:
    key = envelope.find(_BODY_KEYS)
    return envelope.pop_object(key) if key else envelope


def _check_succeeded(raw: RawObject) -> None:
    status = str(raw.pop("status_code", None) or 200)
    error = raw.pop_first(("error", "error_code"))
    outcome = raw.pop("type") if raw.get("type") in ("succeeded", "errored", "canceled", "expired") else None
    if error or not status.startswith("2") or outcome not in (None, "succeeded"):
        raise Drop("request failed", f"{error or outcome or status!s:.200}")


def _check_finished(raw: RawObject) -> None:
    if cause := read_cut_off(raw):
        raise Drop(CUT_OFF, cause)
