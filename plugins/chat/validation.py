"""Validates a conversation, and makes the repairs that cannot change its meaning."""

from itertools import count

from headrace.plugin import Invalid, Notes
from headrace.plugins.chat.conversation import Call, Conversation, Message


def validate(conversation: Conversation, notes: Notes) -> None:
    """Repair a conversation in place so that it keeps the rules of `Conversation`, or raise `Invalid`.

    Missing call ids are generated, replies that are empty or have no prompt get weight 0, and messages after
    the last reply are removed. Each repair is counted in `notes`.
    """
    messages = conversation.messages
    if _needs_no_repair(messages):
        return
    last_reply = -1
    has_tool_use = False
    for index, message in enumerate(messages):
        if message.role == "assistant":
            last_reply = index
        if message.calls or message.role == "tool":
            has_tool_use = True
    if has_tool_use:
        _pair_results_with_calls(messages, notes)
    has_prompt = False
    for message in messages[: last_reply + 1]:
        if message.role != "assistant":
            message.weight = 1.0
            has_prompt = has_prompt or bool(message.content.strip())
        elif message.is_trained and not (
            message.calls or message.content.strip() or message.reasoning.strip()
        ):
            notes["empty replies, not trained"] += 1
            message.weight = 0.0
        elif message.is_trained and not has_prompt:
            notes["replies before any prompt, not trained"] += 1
            message.weight = 0.0
    if not conversation.reply_indices() or (conversation.only_last and not messages[last_reply].is_trained):
        raise Invalid("nothing to train on", _explain_untrained(messages[: last_reply + 1]))
    if len(messages) > last_reply + 1:
        notes["messages after the last reply, cut"] += len(messages) - last_reply - 1
        del messages[last_reply + 1 :]


def _needs_no_repair(messages: list[Message]) -> bool:
    """Return whether this is the usual conversation: texts of weight 1, from a prompt to a reply."""
    for message in messages:
        text = message.content
        if not text or text.isspace() or message.weight != 1 or message.calls or message.role == "tool":
            return False
    return bool(messages) and messages[0].role != "assistant" == messages[-1].role


def _explain_untrained(messages: list[Message]) -> str:
    """Return why the last reply is not trained. `messages` ends on that reply, or is empty."""
    if not messages:
        return "it has no assistant message"
    reply = messages[-1]
    if not (reply.calls or reply.content.strip() or reply.reasoning.strip()):
        return "the last reply is empty"
    has_prompt = any(message.role != "assistant" and message.content.strip() for message in messages)
    return "the last reply has weight 0" if has_prompt else "the prompt is missing or empty"


def _pair_results_with_calls(messages: list[Message], notes: Notes) -> None:
    """Give every call an id, and every tool result the id of its call and, if it has no name, the call's."""
    used_ids = {call.id for message in messages for call in message.calls}
    used_ids |= {message.call_id for message in messages}
    new_ids = (call_id for number in count(1) if (call_id := f"call{number:05d}") not in used_ids)
    pending: list[Call] = []  # the unanswered calls of the latest reply that has any
    for number, message in enumerate(messages, 1):
        if message.role == "tool":
            call = _find_call(message, pending)
            if call is None:
                id_detail = f" (id {message.call_id!r})" if message.call_id else ""
                raise Invalid("tool result answers no call", f"message {number}{id_detail}")
            notes["tool results that come before an earlier call's"] += call is not pending[0]
            pending = [other for other in pending if other is not call]
            if not call.id:
                notes["missing call ids, made up"] += 1
                call.id = message.call_id or next(new_ids)
            message.call_id = call.id
            message.name = message.name or call.name
        elif message.calls:
            pending = list(message.calls)
    for message in messages:
        for call in message.calls:
            if not call.id:
                notes["missing call ids, made up"] += 1
                call.id = next(new_ids)


def _find_call(result: Message, pending: list[Call]) -> Call | None:
    """Return the pending call that a tool result answers, matching by id, then by name, then by order."""
    if result.call_id:
        candidates = [call for call in pending if call.id == result.call_id]
        candidates = candidates or [call for call in pending if not call.id]
    else:
        candidates = pending
    same_name = [call for call in candidates if call.name == result.name]
    return next(iter(same_name or candidates), None)
