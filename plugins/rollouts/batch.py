"""The batch of the rollouts kind."""

from typing import NotRequired, TypedDict

from torch import Tensor

from headrace.plugins.language.batch import LanguageBatch


class ReplyCounts(TypedDict):
    """How many of a step's trained replies, on all ranks, have a known value under each of these keys."""

    rewards: int
    policy_steps: int


class RolloutBatch(LanguageBatch):
    """A chat batch with each reply's values repeated on its tokens, aligned with `labels`.

    The tokens of a reply that a filter left out stay as context, with a loss weight of 0.
    """

    advantages: Tensor
    """The reply's advantage, float32 `[rows, seq_len]`. It is 0 outside trained replies."""
    logprobs: Tensor
    """The sampler's logprob of each token, float32 `[rows, seq_len]`. It is NaN where none is known."""
    policy_steps: Tensor
    """The global step of the policy that sampled the reply, float32 `[rows, seq_len]`, or NaN."""
    rewards: Tensor
    """The reward of the reply's trajectory, float32 `[rows, seq_len]`, or NaN."""
    reply_ids: Tensor
    """The number of the trained reply in this batch, from 1, int64 `[rows, seq_len]`. Other tokens have 0."""
    replies: int
    """The number of trained replies in the whole step, on all ranks, and at least 1."""
    replies_with: ReplyCounts
    """The denominators of the step's mean reward and mean age."""
    temperature: NotRequired[float]
    """For a job with `sample`, the temperature at which the replies were drawn."""
    sampled: NotRequired[dict[str, float]]
    """For such a job, the step's metrics over all replies that were drawn, trained or not."""
