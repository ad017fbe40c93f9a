"""Merges a trajectory's calls into few conversations, so that a shared history is tokenized only once."""

from collections.abc import Hashable, Sequence

from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.rollouts.records import Reply, Thread


def message_key(message: Message) -> Hashable:
    """Return a key that is equal for messages which differ at most in call ids, names and weights."""
    calls = tuple((call.name, call.arguments) for call in message.calls)
    images = tuple(image.source for image in message.images)
    return message.role, message.content, message.reasoning, calls, images


def merge_calls(calls: Sequence[tuple[Conversation, Reply]]) -> list[Thread]:
    """Merge each call into a later one that has the same tools, and whose prompt begins with all of it.

    Each conversation must end on its call's reply. The calls are entered into a trie of messages from last to
    first, which takes time linear in their size. Every reply is trained exactly once, in the context that it
    was sampled in. The weights of the messages are changed in place.
    """
    trie: dict[Hashable, int] = {}  # (parent node, message key) -> node, and tools -> root node
    thread_by_node: dict[int, Thread] = {}  # the nearest later thread whose prompt passes through the node
    threads: list[Thread] = []
    for conversation, reply in reversed(calls):
        path = [trie.setdefault(conversation.tools, len(trie))]
        for message in conversation.messages:
            path.append(trie.setdefault((path[-1], message_key(message)), len(trie)))
        reply_index = len(conversation.messages) - 1
        reply_weight = conversation.messages[-1].weight
        thread = thread_by_node.get(path[-1])
        if thread is None or reply_index in thread.replies:  # of two equal calls, each is trained
            thread = Thread(conversation, {})
            threads.append(thread)
            thread_by_node |= dict.fromkeys(path[:-1], thread)
            for message in conversation.messages:
                message.weight = 0.0
        thread.replies[reply_index] = reply
        thread.conversation.messages[reply_index].weight = reply_weight
    return threads[::-1]
