"""The `turn_prefixes` augmenter: gives each reply of a conversation a sample of its own."""

from collections.abc import Iterator
from random import Random

from headrace.plugin import Augmenter
from headrace.plugins.chat.conversation import Conversation


class TurnPrefixes(Augmenter[Conversation]):
    """For chats with `only_last`: adds a shorter conversation that ends on each earlier reply."""

    record_type = Conversation
    random = False

    def augment(self, record: Conversation, rng: Random) -> Iterator[Conversation]:
        # Without `only_last` every reply is trained already, and a prefix would train it again.
        if record.only_last:
            for index, message in enumerate(record.messages[:-1]):
                if message.is_trained:
                    yield Conversation(record.messages[: index + 1], record.tools, only_last=True)
        yield record
