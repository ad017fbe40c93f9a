"""Reduces a conversation to the `Dialogue` from which the engine finds its topic."""

from headrace.plugin.kind import Dialogue
from headrace.plugins.chat.conversation import Message


def to_dialogue(messages: list[Message], tools: str, prompt_length: int | None = None) -> Dialogue:
    """Sort messages by role. With `prompt_length`, all after that many count as replies."""
    prompts, context = [], [tools]
    replies = [] if prompt_length is None else list(map(_to_text, messages[prompt_length:]))
    for message in messages[:prompt_length]:
        if message.role == "user":
            prompts.append(_to_text(message))
        elif message.role == "system" and not prompts:
            context.append(_to_text(message))
        else:
            replies.append(_to_text(message))
    return Dialogue(prompts, replies, "".join(context))


def _to_text(message: Message) -> str:
    """Return what a message says. The same words about another image are another prompt."""
    if not (message.images or message.calls):
        return message.content
    calls = (f"{call.name}{call.arguments}" for call in message.calls)
    return "\0".join([message.content, *(image.source for image in message.images), *calls])
