"""Parses a trajectory from any of its layouts: messages, prompt and completion, Responses API, or calls."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.conversation import IMAGE, Conversation, Message
from headrace.plugins.chat.layouts import build_conversation
from headrace.plugins.chat.messages import read_messages
from headrace.plugins.chat.placeholders import PLACEHOLDER, attach_images
from headrace.plugins.chat.tools import decode_if_json
from headrace.plugins.fields import describe_keys, describe_value, encode_group
from headrace.plugins.rollouts import responses_api
from headrace.plugins.rollouts.merging import merge_calls, message_key
from headrace.plugins.rollouts.records import Outcome, Reply, Thread, Trajectory
from headrace.plugins.rollouts.replies import clamp_step, parse_number, parse_reply
from headrace.store.hashing import fingerprint

Record = Mapping[str, Any]

FIELDS = ("messages", "calls", "prompt", "completion", "system", "tools", "images", "reward", "group", "step")
"""The names that a source's `fields` can map to its own keys."""

# These keys hold the conversation, and are too large to store a second time for the scorer.
_BULKY_KEYS = {"messages", "calls", "responses_create_params", "response", "completion", "tools", "images"}


def parse_record(record: Record, statuses: Collection[str], notes: Notes) -> Trajectory:
    """Return a raw record's trajectory, not yet validated. Only calls with one of `statuses` are used."""
    if record.get("calls") is not None:
        threads = merge_calls(_parse_calls(record["calls"], record.get("step"), statuses, notes))
    else:
        threads = [_parse_thread(record, notes)]
    conversation = threads[0].conversation
    prompt = conversation.messages[: min(threads[0].replies, default=None)]
    group = _group_key(record.get("group"), conversation.tools, prompt)
    return Trajectory(threads, group, _parse_outcome(record, prompt))


def _group_key(group: object, tools: str, prompt: list[Message]) -> bytes:
    """Return the key of a record's group: its `group`, or else a hash of its tools and its first prompt."""
    if group in (None, ""):
        return fingerprint(msgspec.msgpack.encode([tools, *map(message_key, prompt)]))
    return encode_group(group)


class _ScorerRecord(msgspec.Struct):
    group: Any = None


def has_named_group(record: Trajectory) -> bool:
    """Return whether the raw record had a `group`, which is among the keys that are kept for the scorer."""
    return msgspec.json.decode(record.outcome.scorer_record, type=_ScorerRecord).group not in (None, "")


def _parse_outcome(record: Record, prompt: list[Message]) -> Outcome:
    global_step = parse_number(record.get("global_step"), "`global_step`")
    raw_rewards = record.get("group_rewards")
    if not isinstance(raw_rewards, list | None):
        raise Invalid("not a number", f"`group_rewards` is {describe_value(raw_rewards)}, not a list")
    reward = parse_number(record.get("reward"), "`reward`")
    group_rewards = None
    if raw_rewards is not None:
        numbers = (parse_number(value, "one of the group's rewards") for value in raw_rewards)
        group_rewards = [number for number in numbers if number is not None]
    # A queue's records have both keys. Without `group_rewards`, a `global_step` is not taken for this run's.
    queue_step = None if group_rewards is None else clamp_step(global_step)
    return Outcome(reward, group_rewards, queue_step, _encode_for_scorer(record, prompt))


def _parse_thread(record: Record, notes: Notes) -> Thread:
    """Parse a record that holds one conversation. An assistant message in its prompt is not trained."""
    request = record.get("responses_create_params")
    if record.get("messages") is not None:
        raw_prompt = []
        raw_messages = decode_if_json(record["messages"], "messages are not JSON", "`messages`")
        if responses_api.has_items(raw_messages):
            raw_messages = responses_api.to_messages(raw_messages)
    elif isinstance(request, dict):
        response = record.get("response")
        output = response.get("output") if isinstance(response, dict) else None
        raw_prompt = responses_api.to_messages(request.get("input"))
        raw_messages = responses_api.to_messages(output or [])
        record = {"system": request.get("instructions"), "tools": request.get("tools"), **record}
    elif record.get("prompt") is not None:
        raw_prompt = responses_api.to_messages(record["prompt"])
        raw_messages = record.get("completion") or []
        if not isinstance(raw_messages, list):
            raw_messages = [{"role": "assistant", "content": raw_messages}]
    else:
        advice = "Name its keys with `fields`, such as `fields: {messages: traj, group: task_id}`"
        raise Invalid("unknown layout", f"{describe_keys(record)}. {advice}")

    prompt = read_messages(raw_prompt, "prompt", notes)
    completion = read_messages(raw_messages, "messages", notes)
    for message, _ in prompt:
        message.weight = 0.0
    conversation = _build_conversation([message for message, _ in (*prompt, *completion)], record)
    replies = {
        index: parse_reply(raw, f"message {index + 1}", record.get("step"))
        for index, (message, raw) in enumerate(completion, len(conversation.messages) - len(completion))
        if message.is_trained
    }
    return Thread(conversation, replies)


def _parse_calls(
    calls: Any, record_step: Any, statuses: Collection[str], notes: Notes
) -> list[tuple[Conversation, Reply]]:
    """Parse a list of chat completion calls. Each usable one gives a conversation that ends on its reply."""
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Invalid("malformed call", f"`calls` is {describe_value(calls)}, not a list of objects")
    usable_calls = []
    for number, call in enumerate(calls, 1):
        status = str(call.get("status", "completed"))
        if status not in statuses:
            notes[f"calls with the status {status[:20]}, not used"] += 1
            continue
        request, response = call.get("request"), call.get("response")
        if not isinstance(response, dict):
            notes["calls that gave an error or no response, not used"] += 1
            continue
        try:
            choice = response["choices"][0]
            raw_messages = [*request["messages"], {"role": "assistant"} | choice["message"]]
        except (LookupError, TypeError):
            detail = f"call {number} lacks `request.messages` or `response.choices[0].message`"
            raise Invalid("malformed call", detail) from None
        try:
            messages = [message for message, _ in read_messages(raw_messages, "messages", notes)]
            conversation = _build_conversation(messages, request)
        except Invalid as error:
            raise Invalid(error.reason, f"call {number}: {error.detail}") from None
        # A reply's values may stand on its message, its choice or its call. The outermost wins.
        levels = raw_messages[-1], choice, call
        values = {key: value for level in levels for key, value in level.items() if value is not None}
        usable_calls.append((conversation, parse_reply(values, f"call {number}", record_step)))
    if not usable_calls:
        raise Drop("nothing generated", f"none of its {len(calls)} calls is usable")
    return usable_calls


def _build_conversation(messages: list[Message], record: Record) -> Conversation:
    """Return the conversation of these messages, with the record's images, system prompt and tools."""
    attach_images(messages, record.get("images"))
    return build_conversation(messages, record)


def _encode_for_scorer(record: Record, prompt: list[Message]) -> str:
    """Return the JSON that a scorer gets: the record's small keys, with the first prompt as `messages`."""
    messages = [{"role": m.role, "content": m.content.replace(IMAGE, PLACEHOLDER)} for m in prompt]
    small_values = {key: value for key, value in record.items() if key not in _BULKY_KEYS}
    return msgspec.json.encode(small_values | {"messages": messages}, enc_hook=str).decode()
