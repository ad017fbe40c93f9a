"""The records and samples of the rollouts kind, as they are stored between steps."""

from msgspec import Struct, field

from headrace.plugins.chat.conversation import Conversation
from headrace.plugins.chat.masks import MaskedText


class Reply(Struct, omit_defaults=True, gc=False):
    """What the sampler recorded of one call to the policy, beside the message itself. All is optional."""

    advantage: float | None = None
    """The reply's own advantage, which replaces the one computed from the trajectory's reward."""
    step: int | None = None
    """The global step of the policy that sampled it."""
    ids: list[int] = []
    """The ids of the sampled tokens."""
    tokens: list[bytes] = field(default_factory=list, name="pieces")
    """The bytes of each sampled token. If `ids` is given too, both have the same length."""
    logprobs: list[float] = []
    """The sampler's logprob of each sampled token, with NaN where it gave none, or else an empty list."""
    is_truncated: bool = field(default=False, name="cut_off")
    """Whether sampling ended at a length limit, so that the policy did not choose to stop."""


class Thread(Struct, array_like=True, gc=False):
    """One conversation of a trajectory, with what is known of its trained replies."""

    conversation: Conversation
    replies: dict[int, Reply]
    """The replies, by the index of their message. A thread without any is only a prompt."""


class Outcome(Struct, array_like=True, gc=False):
    """The values that belong to a whole trajectory, and go with each of its samples."""

    reward: float | None
    group_rewards: list[float] | None
    """The rewards of its group, if the record lists them. Otherwise `select` collects them in the source."""
    global_step: int | None
    """For a record from a queue, the global step at which it was read."""
    scorer_record: str
    """The JSON of the record that a scorer gets: the first prompt, and the raw record's small keys."""


class Trajectory(Struct, array_like=True, gc=False):
    """A parsed record: one attempt at a task."""

    threads: list[Thread]
    """Its conversations. There are several if its calls do not all continue one another."""
    group: bytes
    """The key of its task. Trajectories with the same key share a baseline and a split."""
    outcome: Outcome


class Episode(Struct, array_like=True, gc=False):
    """A sample: one thread, rendered with the chat template."""

    sequences: list[MaskedText]
    """Its texts. There are several if the template rewrites earlier turns."""
    replies: list[Reply]
    """The replies, in the order of the trained spans of `sequences`."""
    outcome: Outcome
