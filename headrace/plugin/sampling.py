"""The contract of a built-in kind whose records are prompts, to which training draws and rewards replies."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Struct
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from headrace.errors import Drop
from headrace.models.server import DEFAULT_CONCURRENCY, check_url
from headrace.plans.plan import Row
from headrace.plugin.examples import Completion, Example, HasExamples
from headrace.settings.base import Settings
from headrace.settings.secrets import check_reference


class Sampling(Settings):
    """The keys under `sample`."""

    passing = ("url", "api_key", "concurrency", "timeout")

    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """How many replies are drawn for each prompt. Each is measured against the others."""
    temperature: Annotated[float, Field(ge=0.01)] = 1.0
    """The temperature at which replies are drawn, and at which the loss takes their logprobs."""
    steps_per_round: PositiveInt = 1
    """How many steps train on the replies of one round. The later ones are off-policy, and may be clipped."""
    url: Annotated[str, AfterValidator(check_url)] | None = None
    """The address of a [vLLM server](data/rollouts.md#sampling-on-a-server) to sample on, such as
    `http://localhost:8000/v1`. Default: the trainer samples by itself."""
    api_key: Annotated[str, AfterValidator(check_reference)] | None = None
    """Where the server's key is: `env://VARIABLE`, or `secret://BLOCK`. Default: `OPENAI_API_KEY` in the
    environment, if it is set."""
    concurrency: PositiveInt = 4 * DEFAULT_CONCURRENCY
    """The most requests that are open at once. Each asks for one group."""
    timeout: PositiveFloat = 600
    """The seconds to wait for one group."""


class Draw(Struct, array_like=True):
    """A sampled reply."""

    ids: list[int]
    """Its tokens, with the stop token if one was drawn."""
    logprobs: list[float]
    """The sampler's logprob of each, at the sampling temperature."""
    is_truncated: bool = False
    reward: float | None = None
    """None until it is scored, and if a scorer has raised."""


class SampledGroup(NamedTuple):
    """A prompt, with those of its replies that are trained and their advantages."""

    example: Example
    draws: list[Draw]
    advantages: list[float]


class HasPrompts(HasExamples):
    """The mixin for a kind that trains on the model's own replies. Each row of its plan is one prompt."""

    @classmethod
    @abstractmethod
    def sampling(cls, settings: Any) -> Sampling:
        """Return the job's `sample`."""

    @classmethod
    @abstractmethod
    def compute_advantages(cls, settings: Any, rewards: Sequence[float]) -> list[float | Drop]:
        """Return the advantage of each reward of a group, or why its reply is not trained."""

    @property
    @abstractmethod
    def seq_len(self) -> int:
        """The most tokens of a prompt and its reply together."""

    @property
    @abstractmethod
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""

    @abstractmethod
    def read_prompt(self, row: Row) -> Example:
        """Return the prompt in a row of the plan."""

    @abstractmethod
    def decode(self, draw: Draw) -> Completion:
        """Return a reply's text, for the scorers. It is never tokenized again."""

    @abstractmethod
    def collate_sampled(
        self, local_groups: Sequence[SampledGroup], global_groups: Sequence[SampledGroup], policy_step: int
    ) -> Mapping[str, Any]:
        """Build a batch from this rank's groups and all of the step's, which were drawn before that step."""
