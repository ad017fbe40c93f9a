"""The `ratings` stage: pairs the rated replies to one prompt that stand in records of their own.

A record is compared with the earlier ones, and owns those pairs. So appending a rating changes no old sample.
Its identity covers its pairs, so `replay` finds it to be new if an earlier rating is corrected.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import islice

import msgspec
from msgspec import structs

from headrace.plugin import Notes
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.preference.comparisons import identify_messages
from headrace.plugins.preference.records import EQUAL_REPLIES, MAX_RATED_REPLIES, TIE, Feedback
from headrace.shards.accounting import HIDDEN
from headrace.shards.parts import Listing, RecordIndex
from headrace.steps.stage import PartContext, StageOutput, Workspace, run_cached
from headrace.store.hashing import DIGEST_SIZE, fingerprint

WITH_RATINGS = f"{HIDDEN}single replies with a rating"
"""The note that parsing adds. Without it on any part, the stage does not run."""
_LIMIT_NOTE = f"ratings compared with only the {MAX_RATED_REPLIES} before them"


def pair_ratings(workspace: Workspace, listing: Listing) -> Listing:
    """Run the stage on one source."""
    return run_cached(workspace, listing, "ratings", lambda: _pair(workspace, listing))


def _pair(workspace: Workspace, listing: Listing) -> StageOutput:
    store, notes, record_indexes = workspace.store, Notes(), []
    items_by_part = [PartContext(store, part).items(Feedback) for part in listing.parts]
    by_prompt: dict[Hashable, dict[Hashable, Feedback]] = defaultdict(dict)
    for part, items in zip(listing.parts, items_by_part, strict=True):
        record_index = store.get_value(part.record_index, RecordIndex)
        identities = bytearray(record_index.identities)
        for item in items:
            record: Feedback = item.value
            if record.rating is None:
                continue
            own, key = record.conversations[0], (_identify_reply(record), record.rating)
            # With the split key, no pair joins two groups that `fields` names.
            prompt = identify_messages(own.messages[: record.prompt_length]), own.tools
            earlier = by_prompt[prompt, record_index.split_key(item.record)]
            if key in earlier:
                record.pairing = "duplicate"
                continue
            notes[_LIMIT_NOTE] += len(earlier) > MAX_RATED_REPLIES
            _compare(record, list(islice(reversed(earlier.values()), MAX_RATED_REPLIES))[::-1], notes)
            earlier[key] = record
            if record.comparisons:
                identity = fingerprint(msgspec.msgpack.encode([record.conversations, record.comparisons]))
                identities[item.record * DIGEST_SIZE : (item.record + 1) * DIGEST_SIZE] = identity
        record_indexes.append(store.put_value(structs.replace(record_index, identities=bytes(identities))))
    data = [store.put_value(items) for items in items_by_part]
    # A source with a table is one whose records share their text, which an erasure must know.
    return StageOutput(data, notes=dict(+notes), tables={"ratings": []}, record_indexes=record_indexes)


def _compare(record: Feedback, others: list[Feedback], notes: Notes) -> None:
    for other in others:
        assert record.rating is not None
        assert other.rating is not None
        if _identify_reply(other) == _identify_reply(record):
            notes[f"pairs of rated replies left out: {EQUAL_REPLIES}"] += 1
        elif other.rating == record.rating:
            notes[f"pairs of rated replies left out: {TIE}"] += 1
        else:
            position = len(record.conversations)
            record.conversations.append(other.conversations[0])
            record.comparisons.append((0, position) if record.rating > other.rating else (position, 0))
            other.pairing = "later"


def _identify_reply(record: Feedback) -> Hashable:
    own: Conversation = record.conversations[0]
    return identify_messages(own.messages[record.prompt_length :])
