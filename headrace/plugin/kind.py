"""The contract of a kind of data, from a raw record to a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import Drop, JobError
from headrace.manifest import Manifest, SourceEntry, Split
from headrace.models import Model
from headrace.plans.batch import Collator
from headrace.plans.plan import Row
from headrace.plugin.base import Notes, Plugin
from headrace.plugin.guess import Guess, Peek
from headrace.plugin.job_info import JobInfo
from headrace.settings.base import Settings
from headrace.settings.job import PrecisionSetting
from headrace.shards.accounting import Account
from headrace.shards.candidates import Candidates
from headrace.shards.groups import GroupReader
from headrace.store import Store

RecordT = TypeVar("RecordT")
SampleT = TypeVar("SampleT")


@dataclass
class Tokenized:
    """The result of `Kind.tokenize`: the rows of one shard. A sample may give several rows, or none."""

    table: pa.Table
    """The kind's own columns, and two of integers: `length`, which is how much of `Kind.capacity` the row
    takes, and `targets`, which is what it adds to the denominator of the loss."""
    samples: Sequence[int]
    """For each row, the index of the sample that it came from, in ascending order."""
    drops: Mapping[int, Drop | JobError] = field(default_factory=dict)
    """By sample index, why a sample has no row. A `JobError` ends the job, and names the record."""
    suspect: bool = False
    """Whether a fast tokenizer disagreed with its reference. The whole source is then redone with `exact`."""


@dataclass(frozen=True)
class View:
    """The result of `Kind.show`: a sample as `headrace inspect` and the report display it."""

    segments: list[tuple[str, bool]]
    """The sample's text in consecutive spans, each with whether it is trained."""
    fields: dict[str, Any]
    """The sample's keys in the output of `inspect --json`."""
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """By file suffix, a function that renders the file that `inspect --write` saves."""


@dataclass(frozen=True)
class Generation:
    """A request from `headrace generate`. Where a value is None, the kind chooses."""

    model: Model
    """The model to generate with. `Kind.generates` has accepted it."""
    prompt: str
    """A message, the start of a text or a description, depending on the kind."""
    given: Path | None
    """A file that goes with the prompt, such as an image or an accompaniment."""
    out: Path | None
    """The file to write the result to."""
    max_tokens: int | None
    """The most new tokens to generate."""
    temperature: float | None
    """The sampling temperature. 0 means greedy decoding."""
    seed: int
    """The seed for sampling."""
    precision: PrecisionSetting | None = None
    """The job's `train.precision`."""


class Dialogue(NamedTuple):
    """The result of `Kind.dialogue`: the parts of a conversation from which its topic is found."""

    prompts: list[str]
    """The user's turns, in order."""
    replies: list[str]
    context: str
    """The system prompt and the tools, or the empty string."""
    has_derived_key: bool = False
    """Whether the record's `split_key` is only a hash of its prompt, and not a group that its data names."""


class Kind(Plugin, ABC, Generic[RecordT, SampleT]):
    """A kind of data, such as chats or MIDI: how its records are parsed, tokenized, batched and shown.

    A subclass sets `record_type`, `sample_type` and `objective`, and implements the abstract methods. The
    engine calls them in this order:

    1. `resolve`, once for each command, turns the job into a recipe.
    2. `parse` validates a raw record. `identity`, `split_key` and `side` then decide whether it is a
       duplicate and whether it is held out.
    3. `convert` turns a record into samples, after the augmenters have run.
    4. `tokenize` turns the samples of a part into the rows of a shard.
    5. `collator` builds batches from shards during training, and `show` displays one sample.

    Steps 2 to 4 run in pool workers, and their results are cached. An instance is made from a recipe and a
    source's options, both of which are in the cache key, so its output must depend on nothing else. Raise
    `Drop` or `Invalid` to leave a record out, and `JobError` to end the job.

    tests/releases/points.py has a complete example.
    """

    Options: ClassVar[type[Settings]] = Settings
    """The keys that each source may set. At the top of the job they are defaults for all sources."""

    record_type: ClassVar[Any]
    """The type that `parse` returns. `msgspec` must be able to store it between steps."""

    sample_type: ClassVar[Any]
    """The type of the samples that `convert` returns. `msgspec` must be able to store it too."""

    objective: ClassVar[str]
    """The name of the default objective. Kinds that have the same one can be mixed in a job."""

    batch_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys of its batches that an objective may list in `needs`."""

    dedup: ClassVar[Literal["none", "exact"]] = "exact"
    """The default of the job's `dedup`."""

    unit: ClassVar[str] = "samples"
    """The plural name of what `seq_len` limits, for messages and the report."""

    has_prose: ClassVar[bool] = False
    """Whether it implements `prose`, which `dedup: near`, `decontaminate` and `role: exclude` need."""

    source: ClassVar[str | None] = None
    """The name of the source plugin to prefer, for the URL schemes that this plugin reads."""

    def __init__(self, recipe: Mapping[str, Any], options: Any, store: Store) -> None:
        self.recipe = recipe
        self.options = options
        self.store = store

    @classmethod
    @abstractmethod
    def resolve(cls, job: JobInfo, settings: Any, store: Store) -> dict[str, Any]:
        """Return the recipe: JSON values that hold all that `convert`, `tokenize` and `collator` need.

        The recipe is saved in the manifest and must be the same on every machine. So put a tokenizer or a
        template into it by content, for instance as the digest that `store.put` returns, and never by path.
        """

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The total `length` that one row of a batch holds. The loader packs samples up to it."""

    @classmethod
    @abstractmethod
    def parse(cls, raw: object, options: Any, notes: Notes) -> RecordT:
        """Validate one raw record and return it as a `record_type`, or raise `Invalid`.

        It gets no recipe, so that a change of tokenizer or template does not parse the data again.
        """

    @classmethod
    def identity(cls, record: RecordT) -> bytes:
        """Return the bytes by which exact duplicates are found. The default is the whole record."""
        return msgspec.msgpack.encode(record)

    @classmethod
    def split_key(cls, record: RecordT) -> bytes | None:
        """Return a key that keeps related records in the same split, or None to split by `identity`."""
        return None

    @classmethod
    def side(cls, record: RecordT) -> Split | None:
        """Return the split that the record's own data assigns it to, or None to let `holdout` decide."""
        return None

    @classmethod
    def prose(cls, record: RecordT, notes: Notes) -> str:
        """Return the text by which near duplicates and contamination are found, if `has_prose` is set.

        Leave out what many records share by design, such as a system prompt.
        """
        raise NotImplementedError

    @classmethod
    def strings_in(cls, raw: object) -> Iterator[str]:
        """Yield every text in a raw record of any layout, for a source with `role: exclude`."""
        if isinstance(raw, str):
            yield raw
        elif isinstance(raw, dict | list):
            for value in raw.values() if isinstance(raw, dict) else raw:
                yield from cls.strings_in(value)

    @abstractmethod
    def convert(self, record: RecordT, notes: Notes) -> list[SampleT]:
        """Turn a record into its samples, or raise `Drop`. A record with no sample counts as dropped."""

    @abstractmethod
    def tokenize(self, samples: list[SampleT], notes: Notes, *, exact: bool) -> Tokenized:
        """Tokenize all samples of one part. Each must get a row, or an entry in `Tokenized.drops`.

        With `exact`, do not use a fast path that is only checked on a sample of its input.
        """

    @abstractmethod
    def collator(self, manifest: Manifest) -> Collator:
        """Return the function that builds a batch from this rank's rows and all rows of the step.

        The second list serves to compute the denominator of the loss, which must be the same on all ranks. A
        row without samples is a filler, and must add nothing to the loss. The loader adds the key `step`.
        """

    @abstractmethod
    def show(self, source: SourceEntry, row: Row) -> View:
        """Describe the one sample in `row` as the model sees it."""

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """Tell `headrace init` how to train on a file, or return None if the file is not of this kind."""
        return None

    @classmethod
    def generates(cls, model: Model) -> bool:
        """Return whether `generate` can use this model."""
        return False

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        """Answer `headrace generate`. `--json` prints the whole result, and otherwise only its `text`."""
        raise NotImplementedError

    # The remaining members are for built-in kinds only, and may change.

    @classmethod
    def load_options(cls, options: Any, folder: Path) -> Any:
        """Return a source's options with the content of the files that they name, for the cache keys."""
        return options

    @classmethod
    def unbundle(cls, raw: object) -> Sequence[object] | None:
        """Return the raw records of a line that bundles several, or None if it is one record."""
        return None

    @classmethod
    def check_rewritten(cls, record: RecordT, notes: Notes) -> None:
        """Repair in place a record that a filter has changed, or raise `Invalid` as `parse` would."""
        return

    variants: ClassVar[Mapping[str, str]] = {}
    """By top-level key, the kind that takes this one's place in a job that sets the key."""
    yields_in_mixtures: ClassVar[bool] = False
    """Whether `init` leaves its files to other kinds if they lie among data that it cannot be mixed with."""

    is_opt_in: ClassVar[bool] = False
    """Whether `init` chooses it only if `--kind` names it, since another kind reads the same data."""
    has_dialogue: ClassVar[bool] = False
    """Whether it implements `dialogue`."""

    @classmethod
    def dialogue(cls, record: RecordT) -> Dialogue | None:
        """Return the record's conversation, or None if its topic is its split key."""
        return None

    @classmethod
    def named_group(cls, raw: object, options: Any, notes: Notes) -> bytes | None:
        """Return the group that the source's `fields` names for a raw record. It replaces the split key."""
        return None

    @property
    def bucketed(self) -> bool:
        """Whether each training step takes its samples from one bucket. See `headrace.plans.bucketed`."""
        return False

    @classmethod
    def score(cls, record: RecordT) -> float | None:
        """Return a number, such as a reward, that `select` can read even after the record was dropped."""
        return None

    @classmethod
    def select(cls, settings: Any, parts: Iterable[Candidates]) -> Iterable[Candidates]:
        """Yield a source's parts in order, after dropping rows or adding columns that depend on all parts."""
        return parts

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        """Raise `JobError` for a problem that shows only in the account of a whole source."""

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        """Return a histogram of a source's lengths: entry n counts the samples that have n tokens."""
        counts = np.zeros(self.capacity + 1, np.int64)
        for group in (*source.train, *source.held_out):
            counts += np.bincount(GroupReader(self.store, group).lengths, minlength=len(counts))
        return np.trim_zeros(counts, "b")

    def token_counts(self, source: SourceEntry) -> tuple[int, int]:
        """Return how many tokens a source's training split has, and how many of them are trained."""
        return sum(group.tokens for group in source.train), sum(group.targets for group in source.train)
