"""The records and samples of the preference kind, as they are stored between steps."""

from typing import Literal

from msgspec import Struct

from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.masks import MaskedText

THUMB_NOTES = {True: "replies with a thumb up", False: "replies with a thumb down"}
"""The notes that count them. The objectives that need pairs look for them."""
EQUAL_REPLIES = "equal replies"
TIE = "tie"
MAX_RATED_REPLIES = 32
"""The pairs of one prompt grow with the square of its replies."""

Comparison = tuple[int | None, int | None]
"""The positions of a chosen and of a rejected conversation. A reply with a thumb has only one of them."""


class Feedback(Struct, array_like=True, gc=False):
    """A parsed record: one prompt with some replies, and what was said of them."""

    conversations: list[Conversation]
    """For each reply, the prompt followed by it. A reply may go on for several turns."""
    prompt_length: int
    """How many messages at the start of each are the prompt. None of them is trained."""
    comparisons: list[Comparison]
    rating: float | None = None
    """For a single rated reply. The `ratings` stage then compares it with those of other records."""
    pairing: Literal["none", "later", "duplicate"] = "none"
    """Whether a later record compares its own reply with this one, or an earlier one is the same."""
    has_named_group: bool = False


class RenderedComparison(Struct, array_like=True, gc=False):
    """A sample. A side has several sequences if the template rewrites history, or none beside a thumb."""

    chosen: list[MaskedText]
    rejected: list[MaskedText]
