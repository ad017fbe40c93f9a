"""The records and samples of rollouts."""

from msgspec import Struct

from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.masks import Masked


class Reply(Struct, omit_defaults=True, gc=False):
    """What is known of one call to the policy, beside its message."""

    advantage: float | None = None
    step: int | None = None
    """The global step of the policy that made it."""
    ids: list[int] = []
    pieces: list[bytes] = []
    logprobs: list[float] = []
    """The sampled tokens, as ids or as text or both, and a logprob for each or none at all."""
    cut_off: bool = False
    """Sampling ended at a length limit, so the policy did not choose to stop."""


class Thread(Struct, array_like=True, gc=False):
    conversation: Conversation
    replies: dict[int, Reply]
    """By the place of its message. A thread without any is only a prompt."""


class Outcome(Struct, array_like=True, gc=False):
    reward: float | None
    group_rewards: list[float] | None
    """If the record brings them. Else they are those of its group in the source."""
    now: int | None
    """For a record from a queue, the global step at which it was read."""
    reference: str
    """For a scorer: the first prompt and the record's other keys, as JSON."""


class Trajectory(Struct, array_like=True, gc=False):
    threads: list[Thread]
    group: bytes
    outcome: Outcome


class Episode(Struct, array_like=True, gc=False):
    """A rendered thread. Its replies are in the order of its spans."""

    sequences: list[Masked]
    replies: list[Reply]
    outcome: Outcome
