"""Parses a trajectory from any of its layouts: messages, prompt and completion, Responses API, or calls."""

from collections.abc import Collection
from typing import Any

import msgspec

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.context import build_conversation
from headrace.plugins.chat.conversation import IMAGE, Conversation, Message, Role
from headrace.plugins.chat.logs import FURTHER_CHOICES
from headrace.plugins.chat.messages import Parsed, holds_messages, read_message, read_messages
from headrace.plugins.chat.placeholders import PLACEHOLDER, attach_images
from headrace.plugins.chat.signals import read_cut_off
from headrace.plugins.chat.tools import read_tools
from headrace.plugins.fields import RawRecord, encode_group
from headrace.plugins.raw import RawObject
from headrace.plugins.rollouts.merging import merge_calls, message_key
from headrace.plugins.rollouts.records import Outcome, Reply, Thread, Trajectory
from headrace.plugins.rollouts.replies import clamp_step, parse_reply
from headrace.plugins.values import describe_value, parse_number
from headrace.store.hashing import fingerprint
from headrace.strings.literals import decode_cell

FIELDS = ("messages", "calls", "prompt", "completion", "system", "tools", "images", "reward", "group", "step")
"""The names that a source's `fields` can map to its own keys."""

# These keys hold the conversation, and are too large to store a second time for the scorer.
_BULKY_KEYS = {"messages", "calls", "responses_create_params", "response", "completion", "tools", "images"}


def parse_record(record: RawRecord, statuses: Collection[str], notes: Notes) -> Trajectory:
    """Return a raw record's trajectory, not yet validated. Only calls with one of `statuses` are used."""
    small_values = {key: value for key, value in record.items() if key not in _BULKY_KEYS}
    step = record.pop("step", None)
    layout = record.find_mapped_first(("calls", "messages", "responses_create_params", "prompt"))
    if layout is None:
        advice = "Name its keys with `fields`, such as `fields: {messages: traj, group: task_id}`"
        raise Invalid("unknown layout", f"{record.describe()}. {advice}")
    if layout == "calls":
        threads = merge_calls(_parse_calls(record, step, statuses, notes))
    else:
        threads = [_parse_thread(record, layout, step, notes)]
    if read_cut_off(record) and threads[-1].replies:
        threads[-1].replies[max(threads[-1].replies)].is_truncated = True
    conversation = threads[0].conversation
    prompt = conversation.messages[: min(threads[0].replies, default=None)]
    group = _group_key(record.pop("group", None), conversation.tools, prompt)
    return Trajectory(threads, group, _parse_outcome(record, _encode_for_scorer(small_values, prompt)))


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


def _parse_outcome(record: RawRecord, scorer_record: str) -> Outcome:
    global_step = parse_number(record.pop("global_step", None), "`global_step`")
    raw_rewards = decode_cell(record.pop("group_rewards", None))
    if not isinstance(raw_rewards, list | None):
        raise Invalid("not a number", f"`group_rewards` is {describe_value(raw_rewards)}, not a list")
    reward = parse_number(record.pop("reward", None), f"`{record.spell('reward')}`")
    group_rewards = None
    if raw_rewards is not None:
        numbers = (parse_number(value, "one of the group's rewards") for value in raw_rewards)
        group_rewards = [number for number in numbers if number is not None]
    # A queue's records have both keys. Without `group_rewards`, a `global_step` is not taken for this run's.
    queue_step = None if group_rewards is None else clamp_step(global_step)
    return Outcome(reward, group_rewards, queue_step, scorer_record)


def _parse_thread(record: RawRecord, layout: str, step: object, notes: Notes) -> Thread:
    """Parse a record that holds one conversation. An assistant message in its prompt is not trained."""
    prompt: list[Parsed] = []
    if layout == "messages":
        completion = read_messages(record, layout, notes)
        if "completion" in record.fields:
            prompt, completion = completion, _read_turns(record, "completion", "assistant", notes)
    elif layout == "prompt":
        prompt = _read_turns(record, "prompt", "user", notes)
        completion = _read_turns(record, "completion", "assistant", notes)
    else:
        request = record.pop_object(layout)
        prompt = _read_turns(request, "input", "user", notes)
        completion = _read_turns(record.pop_object("response"), "output", "assistant", notes)
        record.setdefault("system", request.pop("instructions", None))
        if "tools" not in record:
            record["tools"] = read_tools(request, "tools", notes)
    for message, _ in prompt:
        message.weight = 0.0
    conversation = _build_conversation([message for message, _ in (*prompt, *completion)], record, notes)
    replies = {
        index: parse_reply([raw] if raw else [], f"message {index + 1}", step)
        for index, (message, raw) in enumerate(completion, len(conversation.messages) - len(completion))
        if message.is_trained
    }
    return Thread(conversation, replies)


def _read_turns(owner: RawObject, key: str, role: Role, notes: Notes) -> list[Parsed]:
    """Pop a list of messages, or else the text of one message with this role."""
    if holds_messages(owner.get(key)):
        return read_messages(owner, key, notes)
    text = owner.pop_text(key)
    return [(Message(role, text), None)] if text or role == "user" else []


def _parse_calls(
    record: RawRecord, record_step: object, statuses: Collection[str], notes: Notes
) -> list[tuple[Conversation, Reply]]:
    """Parse a list of chat completion calls. Each usable one gives a conversation that ends on its reply."""
    calls = decode_cell(record.pop("calls"))
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Invalid("malformed call", f"`calls` is {describe_value(calls)}, not a list of objects")
    usable_calls = []
    for number, call in enumerate(calls, 1):
        status = str(call.get("status", "completed"))
        if status not in statuses:
            notes[f"calls with the status {status[:20]}, not used"] += 1
        elif not isinstance(call.get("response"), dict):
            notes["calls that gave an error or no response, not used"] += 1
        else:
            usable_calls.append(
                _parse_call(record.open(call, "calls", "[]"), f"call {number}", record_step, notes)
            )
    if not usable_calls:
        raise Drop("nothing generated", f"none of its {len(calls)} calls is usable")
    return usable_calls


def _parse_call(call: RawObject, where: str, record_step: object, notes: Notes) -> tuple[Conversation, Reply]:
    call.discard("status", "_id")
    try:
        request, response = call.pop_object("request"), call.pop_object("response")
        choices = response.pop("choices", None)
        first = choices[0] if isinstance(choices, list) and choices else None
        if not (isinstance(first, dict) and isinstance(first.get("message"), dict) and "messages" in request):
            raise Invalid("malformed call", "it lacks `request.messages` or `response.choices[0].message`")
        notes[FURTHER_CHOICES] += len(choices) - 1
        choice = response.open(first, "choices", "[]")
        choice.discard("index")
        reply = choice.pop_object("message")
        reply.setdefault("role", "assistant")
        parsed = read_messages(request, "messages", notes) + read_message(reply, "its reply", notes)
        conversation = _build_conversation([message for message, _ in parsed], request, notes)
    except Invalid as error:
        raise Invalid(error.reason, f"{where}: {error.detail}") from None
    return conversation, parse_reply([reply, choice, call], where, record_step)


def _build_conversation(messages: list[Message], owner: RawObject, notes: Notes) -> Conversation:
    """Return the conversation of these messages, with their owner's images, system prompt and tools."""
    attach_images(messages, owner)
    return build_conversation(messages, owner, notes)


def _encode_for_scorer(small_values: dict[str, Any], prompt: list[Message]) -> str:
    """Return the JSON that a scorer gets: the record's small keys, with the first prompt as `messages`."""
    messages = [{"role": m.role, "content": m.content.replace(IMAGE, PLACEHOLDER)} for m in prompt]
    return msgspec.json.encode(small_values | {"messages": messages}, enc_hook=str).decode()
