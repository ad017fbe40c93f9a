"""The contract of a built-in kind whose held-out records are prompts for a model to reply to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from headrace.manifest import SourceEntry
from headrace.models import Model
from headrace.plugin.reply import Reply
from headrace.shards import Shard


class Prompt(NamedTuple):
    """A tokenized prompt. It is hashable, so that equal prompts are generated for once."""

    ids: tuple[int, ...]
    max_new_tokens: int
    images: tuple[str, ...] = ()
    """The names of its images in the store."""


class Completion(Struct, frozen=True):
    """What a model has generated for a prompt."""

    text: str
    """The text, with any special tokens, but without the stop token."""
    is_truncated: bool = False


class Example(Struct):
    """One reply to generate and score. A conversation has one for each reply that would be trained."""

    record_id: str
    prompt_ids: list[int]
    """The tokens that precede the reply in training."""
    images: list[str]
    """The names of the prompt's images in the store."""
    values: str
    """A JSON object with the record's own keys, and `messages` and `tools` in OpenAI's format."""
    reference: str = ""
    """The reply in the data, as a JSON message in OpenAI's format. A rollout is no reference, so has none."""
    reference_tokens: int = 0


class Exchange(NamedTuple):
    """The last reply of a sample, and all that precedes it."""

    prompt_ids: NDArray[Any]
    reply_ids: NDArray[Any]
    images: list[str]


ParseReply = Callable[[Example, Completion], Reply]


class HasExamples(ABC):
    """The mixin for a kind that `scorers` can score."""

    @abstractmethod
    def make_examples(self, record_id: str, record: Any, raw: object) -> Iterator[Example]:
        """Yield the examples of a record that is ready for `Kind.convert`. `raw` is the input of `parse`."""

    def read_shard_examples(self, source: SourceEntry) -> Iterator[Example]:
        """Yield the examples that a source's held-out shards hold themselves, for an objective's scorer."""
        return iter(())

    def read_exchange(self, shard: Shard, index: int) -> Exchange | None:
        """Return a sample's last reply, or None if it has none that is meant to be the right one."""
        return None

    @abstractmethod
    def quote_turn(self, ids: NDArray[Any]) -> str:
        """Return the text of the last turn in some tokens, without the template's special tokens."""

    @abstractmethod
    def build_record(self, example: Example) -> dict[str, Any]:
        """Return the record that a scorer is given."""

    @abstractmethod
    def build_request(self, example: Example) -> dict[str, Any]:
        """Return the keys of the chat completion request that asks a server for the example's reply."""

    @abstractmethod
    def create_parser(self, model: Model, examples: Sequence[Example]) -> ParseReply:
        """Return the function that parses completions. Raise `JobError` if it would miss their tool calls."""
