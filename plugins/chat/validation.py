"""Checks a conversation, and makes the repairs that cannot change its meaning."""

from itertools import count

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import Call, Conversation, Message


def validate(conversation: Conversation, notes: Notes) -> None:
    """Changes `conversation` in place."""
    messages = conversation.messages
    last, calls = -1, False
    for place, message in enumerate(messages):
        last = place if message.role == "assistant" else last
        calls = calls or bool(message.calls) or message.role == "tool"
    if calls:
        _pair_results(messages, notes)
    prompted = False
    for message in messages[: last + 1]:
        if message.role != "assistant":
            message.weight = 1.0
            prompted = prompted or bool(message.content.strip())
        elif message.trained and not (message.calls or message.content.strip() or message.reasoning.strip()):
            notes["empty replies, not trained"] += 1
            message.weight = 0.0
        elif message.trained and not prompted:
            notes["replies before any prompt, not trained"] += 1
            message.weight = 0.0
    if not conversation.replies() or (conversation.only_last and not messages[last].trained):
        raise Invalid("nothing to train on", _why_untrained(messages[: last + 1]))
    if len(messages) > last + 1:
        notes["messages after the last reply, cut"] += len(messages) - last - 1
        del messages[last + 1 :]


def _why_untrained(messages: list[Message]) -> str:
    if not messages:
        return "it has no assistant message"
    reply = messages[-1]
    if not (reply.calls or reply.content.strip() or reply.reasoning.strip()):
        return "the last reply is empty"
    prompted = any(message.role != "assistant" and message.content.strip() for message in messages)
    return "the last reply has weight 0" if prompted else "the prompt is missing or empty"


def _pair_results(messages: list[Message], notes: Notes) -> None:
    """Gives every call an id, and every result the id and name of its call."""
    taken = {call.id for message in messages for call in message.calls} | {m.call_id for m in messages}
    fresh = (name for number in count(1) if (name := f"call{number:05d}") not in taken)
    waiting: list[Call] = []
    for number, message in enumerate(messages, 1):
        if message.role == "tool":
            call = _answered_call(message, waiting)
            if call is None:
                known = f" (id {message.call_id!r})" if message.call_id else ""
                raise Invalid("tool result answers no call", f"message {number}{known}")
            waiting[:] = [other for other in waiting if other is not call]
            if not call.id:
                notes["missing call ids, made up"] += 1
            call.id = message.call_id = call.id or message.call_id or next(fresh)
            message.name = message.name or call.name
        elif message.calls:
            waiting = list(message.calls)
    for call in (call for message in messages for call in message.calls if not call.id):
        notes["missing call ids, made up"] += 1
        call.id = next(fresh)


def _answered_call(result: Message, waiting: list[Call]) -> Call | None:
    if result.call_id:
        candidates = [call for call in waiting if call.id == result.call_id]
        candidates = candidates or [call for call in waiting if not call.id]
    else:
        candidates = waiting
    named = [call for call in candidates if call.name == result.name]
    return next(iter(named or candidates), None)
