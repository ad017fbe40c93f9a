"""Recognises a trajectory's layout: one list of messages, a Responses API exchange, or a list of calls."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from headrace.plugin import Drop, Invalid, Notes
from headrace.plugins.chat.conversation import IMAGE, Conversation, Message
from headrace.plugins.chat.layouts import conversation_of
from headrace.plugins.chat.messages import read_messages
from headrace.plugins.chat.placeholders import PLACEHOLDER, attach
from headrace.plugins.chat.tools import from_json
from headrace.plugins.fields import describe, keys_of, text_of
from headrace.plugins.rollouts import responses
from headrace.plugins.rollouts.merging import likeness, merge
from headrace.plugins.rollouts.records import Outcome, Reply, Thread, Trajectory
from headrace.plugins.rollouts.replies import number_of, parse_reply
from headrace.store.hashing import fingerprint

Record = Mapping[str, Any]

FIELDS = ("messages", "calls", "prompt", "completion", "system", "tools", "images", "reward", "group", "step")
_BULKY = {"messages", "calls", "responses_create_params", "response", "completion", "tools", "images"}


def parse_record(record: Record, statuses: Collection[str], notes: Notes) -> Trajectory:
    if record.get("calls") is not None:
        threads = merge(_calls(record["calls"], record.get("step"), statuses, notes))
    else:
        threads = [_thread(record, notes)]
    first = threads[0]
    prompt = first.conversation.messages[: min(first.replies, default=None)]
    group = record.get("group")
    if group in (None, ""):
        key = fingerprint(msgspec.msgpack.encode([first.conversation.tools, *map(likeness, prompt)]))
    else:
        key = text_of(
            int(group) if isinstance(group, float) and group.is_integer() else group, "`group`"
        ).encode()

    rewards, now = record.get("group_rewards"), number_of(record.get("global_step"), "`global_step`")
    if not isinstance(rewards, list | None):
        raise Invalid("not a number", f"`group_rewards` is {describe(rewards)}, not a list")
    known = (number_of(each, "one of the group's rewards") for each in rewards or [])
    outcome = Outcome(
        number_of(record.get("reward"), "`reward`"),
        None if rewards is None else [each for each in known if each is not None],
        None if now is None or rewards is None else int(min(max(now, 0), 2**31)),
        _reference(record, prompt),
    )
    return Trajectory(threads, key, outcome)


def _thread(record: Record, notes: Notes) -> Thread:
    request = record.get("responses_create_params")
    if record.get("messages") is not None:
        context, own = [], from_json(record["messages"], "messages are not JSON", "`messages`")
        own = responses.as_messages(own) if responses.has_items(own) else own
    elif isinstance(request, dict):
        response = record.get("response")
        output = response.get("output") if isinstance(response, dict) else None
        context, own = responses.as_messages(request.get("input")), responses.as_messages(output or [])
        record = {"system": request.get("instructions"), "tools": request.get("tools"), **record}
    elif record.get("prompt") is not None:
        context, own = responses.as_messages(record["prompt"]), record.get("completion") or []
        own = own if isinstance(own, list) else [{"role": "assistant", "content": own}]
    else:
        advice = "Name its keys with `fields`, such as `fields: {messages: traj, group: task_id}`"
        raise Invalid("unknown layout", f"{keys_of(record)}. {advice}")

    history, generated = read_messages(context, "prompt", notes), read_messages(own, "messages", notes)
    for message, _ in history:
        message.weight = 0.0
    conversation = _conversation([message for message, _ in (*history, *generated)], record)
    replies = {
        place: parse_reply(raw, f"message {place + 1}", record.get("step"))
        for place, (message, raw) in enumerate(generated, len(conversation.messages) - len(generated))
        if message.trained
    }
    return Thread(conversation, replies)


def _calls(
    calls: Any, step: Any, statuses: Collection[str], notes: Notes
) -> list[tuple[Conversation, Reply]]:
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Invalid("malformed call", f"`calls` is {describe(calls)}, not a list of objects")
    found = []
    for number, call in enumerate(calls, 1):
        status, request, response = (
            str(call.get("status", "completed")),
            call.get("request"),
            call.get("response"),
        )
        if status not in statuses:
            notes[f"calls with the status {status[:20]}, not used"] += 1
            continue
        if not isinstance(response, dict):
            notes["calls that gave an error or no response, not used"] += 1
            continue
        try:
            choice = response["choices"][0]
            listed = [*request["messages"], {"role": "assistant"} | choice["message"]]
        except (LookupError, TypeError):
            detail = f"call {number} lacks `request.messages` or `response.choices[0].message`"
            raise Invalid("malformed call", detail) from None
        try:
            messages = [message for message, _ in read_messages(listed, "messages", notes)]
            conversation = _conversation(messages, request)
        except Invalid as why:
            raise Invalid(why.reason, f"call {number}: {why.detail}") from None
        given = {
            k: value for each in (listed[-1], choice, call) for k, value in each.items() if value is not None
        }
        found.append((conversation, parse_reply(given, f"call {number}", step)))
    if not found:
        raise Drop("nothing generated", f"none of its {len(calls)} calls is usable")
    return found


def _conversation(messages: list[Message], record: Record) -> Conversation:
    attach(messages, record.get("images"))
    return conversation_of(messages, record)


def _reference(record: Record, prompt: list[Message]) -> str:
    messages = [{"role": m.role, "content": m.content.replace(IMAGE, PLACEHOLDER)} for m in prompt]
    others = {key: value for key, value in record.items() if key not in _BULKY}
    return msgspec.json.encode(others | {"messages": messages}, enc_hook=str).decode()
