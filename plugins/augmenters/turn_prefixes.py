"""The `turn_prefixes` augmenter."""

from collections.abc import Iterator
from random import Random

from headrace.plugin import Augmenter
from headrace.plugins.chat.conversation import Conversation


class TurnPrefixes(Augmenter[Conversation]):
    """With `only_last`, adds one shorter conversation for each earlier reply."""

    record_type = Conversation
    random = False

    def augment(self, record: Conversation, rng: Random) -> Iterator[Conversation]:
        # Without `only_last` every reply is trained already, and a prefix would train it again.
        if record.only_last:
            for place, message in enumerate(record.messages[:-1]):
                if message.trained:
                    yield Conversation(record.messages[: place + 1], record.tools, only_last=True)
        yield record
