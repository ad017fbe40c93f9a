"""The `turn_prefixes` augmenter: gives each reply of a conversation a sample of its own."""

from collections.abc import Iterator
from random import Random

from headrace.plugin import Augmenter
from headrace.plugins.chat.conversation import Conversation, ConversationWithPrefixes


class TurnPrefixes(Augmenter[Conversation]):
    """For chats with `only_last`: adds a shorter conversation that ends on each earlier reply."""

    record_type = Conversation
    random = False

    def augment(self, record: Conversation, rng: Random) -> Iterator[Conversation]:
        for each in self.augment_last(record, rng):
            yield from each.iter_prefixes() if isinstance(each, ConversationWithPrefixes) else [each]

    def augment_last(self, record: Conversation, rng: Random) -> Iterator[Conversation]:
        # Without `only_last` every reply is trained already, and a prefix would train it again.
        has_prefixes = record.only_last and record.reply_indices()
        yield ConversationWithPrefixes(record.messages, record.tools, True) if has_prefixes else record
