"""Folds a trajectory's calls into as few conversations as hold them, in time linear in their size."""

from collections.abc import Hashable, Sequence

from headrace.plugins.chat.conversation import Conversation, Message
from headrace.plugins.rollouts.records import Reply, Thread


def likeness(message: Message) -> Hashable:
    """Messages that are alike differ at most in call ids, names and weights."""
    calls = tuple((call.name, call.arguments) for call in message.calls)
    return message.role, message.content, message.reasoning, calls, tuple(i.source for i in message.images)


def merge(calls: Sequence[tuple[Conversation, Reply]]) -> list[Thread]:
    """Each conversation ends on its call's reply. It folds into a later one whose prompt begins with it."""
    nodes: dict[Hashable, int] = {}  # a trie: (the node before, a message) -> its node
    within: dict[int, Thread] = {}  # by node: the nearest later thread whose prompt passes through it
    threads: list[Thread] = []
    for conversation, reply in reversed(calls):
        path = [nodes.setdefault(conversation.tools, len(nodes))]
        for message in conversation.messages:
            path.append(nodes.setdefault((path[-1], likeness(message)), len(nodes)))
        place, weight = len(conversation.messages) - 1, conversation.messages[-1].weight
        thread = within.get(path[-1])
        if thread is None or place in thread.replies:  # of two equal calls, each is trained
            thread = Thread(conversation, {})
            threads.append(thread)
            within |= dict.fromkeys(path[:-1], thread)
            for message in conversation.messages:
                message.weight = 0.0
        thread.replies[place] = reply
        thread.conversation.messages[place].weight = weight
    return threads[::-1]
