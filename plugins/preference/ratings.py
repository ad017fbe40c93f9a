"""The `ratings` stage: pairs the rated replies to one prompt that stand in records of their own.

A record is compared with the earlier ones, and owns those pairs. So appending a rating changes no old sample,
and `replay` finds its pairs to be new.
"""

from collections import defaultdict
from collections.abc import Hashable

from headrace.plugin import Notes
from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.preference.layouts import identify_messages
from headrace.plugins.preference.records import EQUAL_REPLIES, MAX_RATED_REPLIES, TIE, Feedback
from headrace.shards.accounting import HIDDEN
from headrace.shards.parts import Listing
from headrace.steps.stage import PartContext, StageOutput, Workspace, run_cached

WITH_RATINGS = f"{HIDDEN}single replies with a rating"
"""The note that parsing adds. Without it on any part, the stage does not run."""


def pair_ratings(workspace: Workspace, listing: Listing) -> Listing:
    """Run the stage on one source."""
    return run_cached(workspace, listing, "ratings", lambda: _pair(workspace, listing))


def _pair(workspace: Workspace, listing: Listing) -> StageOutput:
    contexts = [PartContext(workspace.store, part) for part in listing.parts]
    items_by_part = [context.items(Feedback) for context in contexts]
    by_prompt: dict[Hashable, dict[Hashable, Feedback]] = defaultdict(dict)
    notes = Notes()
    for context, items in zip(contexts, items_by_part, strict=True):
        record_index = context.record_index()
        for item in items:
            record: Feedback = item.value
            if record.rating is not None:
                own = record.conversations[0]
                # With the split key, no pair joins two groups that `fields` names.
                prompt = identify_messages(own.messages[: record.prompt_length]), own.tools
                earlier = by_prompt[prompt, record_index.split_key(item.record)]
                others = list(earlier.values())
                notes[f"ratings compared with only the {MAX_RATED_REPLIES} before them"] += (
                    len(others) > MAX_RATED_REPLIES
                )
                _compare(record, others[-MAX_RATED_REPLIES:], notes)
                earlier.setdefault((_identify_reply(record), record.rating), record)
    data = [workspace.store.put_value(items) for items in items_by_part]
    # A source with a table is one whose records share their text, which an erasure must know.
    return StageOutput(data, notes=dict(+notes), tables={"ratings": []})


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
            other.is_paired_later = True


def _identify_reply(record: Feedback) -> Hashable:
    own: Conversation = record.conversations[0]
    return identify_messages(own.messages[record.prompt_length :])
