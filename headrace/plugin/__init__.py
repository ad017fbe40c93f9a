"""What a plugin implements. docs/plugins.md shows how to write one, and lists what is stable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from headrace.errors import Drop, Invalid, JobError
from headrace.plugin.guess import Guess, Peek, Remedy
from headrace.settings import base
from headrace.settings.base import Settings
from headrace.shards.groups import OpenGroup
from headrace.shards.parts import Listing, Origin, Piece

if TYPE_CHECKING:
    import pyarrow as pa

    from headrace.job import Job
    from headrace.manifest import Manifest, SourceEntry, Split
    from headrace.models import Model
    from headrace.plans.plan import Row
    from headrace.plugin.learner import Learner, Setup
    from headrace.plugin.queue import Queue
    from headrace.shards.accounting import Account
    from headrace.shards.candidates import Candidates
    from headrace.store import Store
    from headrace.workspace import Workspace

__all__ = [
    "Augmenter",
    "Converter",
    "Drop",
    "Generation",
    "Guess",
    "Invalid",
    "Kind",
    "Notes",
    "Objective",
    "Origin",
    "Peek",
    "Piece",
    "Remedy",
    "Scorer",
    "Settings",
    "Source",
    "SourceContext",
    "Tokenized",
    "View",
]

RecordT = TypeVar("RecordT")
SampleT = TypeVar("SampleT")

Notes = Counter[str]
"""Counts of what was repaired, cut or assumed, by description. They appear in the account of records."""

Batch = dict[str, Any]

Collator = Callable[[Sequence["Row"], Sequence["Row"]], Batch]
"""Builds a batch from (this rank's rows, all rows of the step)."""


class Plugin:
    version: ClassVar[int] = 1
    """Part of every cache key. Raise it when the same input would give another output."""

    Settings: ClassVar[type[base.Settings]] = base.Settings
    """The plugin's keys in the job file."""


@dataclass(frozen=True)
class SourceContext:
    path: str
    """The source's `path`, as written."""
    folder: Path
    """The job file's folder, which relative paths start from."""
    store: Store
    notes: Notes
    marks: set[str] = field(default_factory=set)
    """What the source found the data to be. The kind chooses its stages by these."""
    folders: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By an origin's file: its folder on disk, and the one that paths in its records must stay inside."""


class Source(Plugin, ABC):
    """Yields raw records in two stages: `cut` runs once and is cheap, `read` runs in pool workers."""

    schemes: ClassVar[tuple[str, ...]] = ()
    """The URL schemes that choose this source when the job has no `use`. A local path has the scheme ''."""

    general: ClassVar[bool] = True
    """Whether any kind can use it. If not, a kind's `source` or a job's `use` must name it."""

    part_bytes: ClassVar[int | None] = None
    """The size of its parts, where a byte of it is far more work than a byte of text."""

    whole: ClassVar[bool] = False
    """Whether its first pieces mean nothing without the rest."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def check(self, context: SourceContext) -> None:
        """Raises `JobError` for a fault that shows without reading anything, such as a missing file."""

    @classmethod
    def leases(cls, settings: Any) -> bool:
        """Whether its records are leased from a `queue` and trained in rounds. `cut` shows what waits."""
        return False

    def queue(self, context: SourceContext) -> Queue:
        raise NotImplementedError

    @abstractmethod
    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        """Yields the data in pieces of about `parts.PART_BYTES` at most. Equal data gives equal pieces."""

    @staticmethod
    @abstractmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        """Yields (line, counted from 0 within the piece; the record, or an `Invalid` that says why not)."""


@dataclass
class Tokenized:
    """The rows of a shard. One sample may give several rows, or none."""

    table: pa.Table
    """The kind's columns, and the integer columns `length` and `targets` (see docs/formats.md)."""
    samples: Sequence[int]
    """For each row, the index of the sample that it came from, never falling."""
    drops: Mapping[int, Drop | JobError] = field(default_factory=dict)
    """By index, why each sample without a row has none. A `JobError` ends the job, naming the record."""
    suspect: bool = False
    """A fast path disagreed with its reference, so the whole source is redone with `exact`."""


@dataclass(frozen=True)
class View:
    """A sample as `headrace inspect` shows it."""

    segments: list[tuple[str, bool]]
    """Its text, in runs that are trained or not."""
    fields: dict[str, Any]
    """Its keys in the JSON output."""
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """By suffix, how to make the files that `--write` saves of it."""


@dataclass(frozen=True)
class Generation:
    """What `headrace generate` asks for. None leaves the choice to the kind."""

    model: Model
    prompt: str
    given: Path | None
    """A file that goes with the prompt."""
    out: Path | None
    max_tokens: int | None
    temperature: float | None
    seed: int


@dataclass(frozen=True)
class Stage:
    """A kind's own step, for work that needs all parts of a source. It runs as a task of its name."""

    name: str
    before: Literal["parse", "augment", "tokenize"]
    run: Callable[[Workspace, Listing], Listing]


class Kind(Plugin, ABC, Generic[RecordT, SampleT]):
    """A kind of data: raw record -> `parse` -> record -> `convert` -> samples -> `tokenize` -> shard rows.

    An instance serves one part. It is made from a recipe and a source's options alone, and both are in the
    part's key, so nothing can change its output without changing that key.
    """

    Options: ClassVar[type[base.Settings]] = base.Settings
    """Keys that each source may set. At the top of the job they are defaults for all sources."""

    record_type: ClassVar[Any]
    sample_type: ClassVar[Any]
    """The types of records and samples. `msgspec` stores them between steps."""

    objective: ClassVar[str]
    """The default objective. Kinds that have the same one can be mixed in a job."""

    batch_keys: ClassVar[frozenset[str]] = frozenset()
    """What its batches hold, for an objective's `needs`."""

    dedup: ClassVar[Literal["none", "exact"]] = "exact"
    """The default of the job's key."""

    unit: ClassVar[str] = "samples"
    """What `seq_len` bounds."""

    has_prose: ClassVar[bool] = False
    """Whether it has `prose`, which `dedup: near`, `decontaminate` and `role: exclude` need."""

    source: ClassVar[str | None] = None
    """The source to prefer, for the schemes that it reads."""

    def __init__(self, recipe: Mapping[str, Any], options: Any, store: Store) -> None:
        self.recipe = recipe
        self.options = options
        self.store = store

    @classmethod
    @abstractmethod
    def resolve(cls, job: Job, settings: Any, store: Store) -> dict[str, Any]:
        """Makes the recipe: JSON values that describe tokenizers and templates by content, not by path."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The total `length` that a row of a batch holds."""

    @property
    def bucketed(self) -> bool:
        """Whether each training step comes from one bucket (see `headrace.plans.bucketed`)."""
        return False

    @classmethod
    def stages(cls, settings: Any, options: Any, listing: Listing) -> list[Stage]:
        """The stages that a source needs, given its parts so far. It is asked at each place for one."""
        return []

    @classmethod
    @abstractmethod
    def parse(cls, raw: object, options: Any, notes: Notes) -> RecordT:
        """Validates one raw record, or raises `Invalid`."""

    @classmethod
    def recognise(cls, peek: Peek) -> Guess | None:
        """For `headrace init`: how to train on this data, if it is of this kind."""
        return None

    @classmethod
    def identity(cls, record: RecordT) -> bytes:
        """Records with equal identities are duplicates."""
        return msgspec.msgpack.encode(record)

    @classmethod
    def prose(cls, record: RecordT, notes: Notes) -> str:
        """What the record says, without what many share by design, such as a system prompt."""
        raise NotImplementedError

    @classmethod
    def strings_in(cls, raw: object) -> Iterator[str]:
        """The texts of a raw record, whatever its layout, for a source with `role: exclude`."""
        if isinstance(raw, str):
            yield raw
        elif isinstance(raw, dict | list):
            for each in raw.values() if isinstance(raw, dict) else raw:
                yield from cls.strings_in(each)

    @classmethod
    def split_key(cls, record: RecordT) -> bytes | None:
        """Records with equal keys fall on the same side of the held-out split. None: use the identity."""
        return None

    @classmethod
    def side(cls, record: RecordT) -> Split | None:
        """The split of a record that comes with one. None: `holdout` decides."""
        return None

    @classmethod
    def score(cls, record: RecordT) -> float | None:
        """A number that `select` can read from the ledger, also after the record has been dropped."""
        return None

    @classmethod
    def select(cls, settings: Any, parts: Iterable[Candidates]) -> Iterable[Candidates]:
        """Yields a source's parts, in order. It may see all first, drop rows, and give them columns."""
        return parts

    @classmethod
    def check(cls, options: Any, account: Account) -> None:
        """Raises `JobError` for a fault that shows only in the account of a whole source."""

    @abstractmethod
    def convert(self, record: RecordT, notes: Notes) -> list[SampleT]:
        """Turns a record into samples, or raises `Drop`."""

    @abstractmethod
    def tokenize(self, samples: list[SampleT], notes: Notes, *, exact: bool) -> Tokenized:
        """Tokenizes all samples of a part. `exact` forbids paths that are only checked by sampling."""

    @abstractmethod
    def collator(self, manifest: Manifest) -> Collator: ...

    @abstractmethod
    def show(self, source: SourceEntry, row: Row) -> View:
        """`row` has one sample."""

    @classmethod
    def generates(cls, model: Model) -> bool:
        """Whether `generate` can use this model."""
        return False

    @classmethod
    def generate(cls, wanted: Generation) -> dict[str, Any]:
        """The result for `--json`. Its `text` is what people are shown."""
        raise NotImplementedError

    def lengths(self, source: SourceEntry) -> NDArray[np.int64]:
        """At place n, how many of a source's `unit` have n tokens."""
        counts = np.zeros(self.capacity + 1, np.int64)
        for group in (*source.train, *source.held_out):
            counts += np.bincount(OpenGroup(self.store, group).lengths, minlength=len(counts))
        return np.trim_zeros(counts, "b")

    def token_counts(self, source: SourceEntry) -> tuple[int, int]:
        """The tokens of a source's training split, and those of them that are trained."""
        return sum(group.tokens for group in source.train), sum(group.targets for group in source.train)


class Augmenter(Plugin, ABC, Generic[RecordT]):
    """Turns a record into the records that replace it. Records of other types pass by."""

    record_type: ClassVar[type]

    random: ClassVar[bool] = True
    """Whether it draws from `rng`. Held-out records skip those that do."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @classmethod
    def draws(cls, settings: Any) -> bool:
        """For an augmenter that is `random` only under some settings."""
        return cls.random

    @abstractmethod
    def augment(self, record: RecordT, rng: Random) -> Iterable[RecordT]:
        """`rng` depends on the job's seed, the record's content and the variant. May raise `Drop`."""


class Converter(Plugin, ABC):
    """Turns a source's raw record into raw records of a layout that the kind knows."""

    @abstractmethod
    def convert(self, raw: Any) -> Iterable[object]:
        """Each record that it yields is counted on its own, with the origin of `raw`. May raise `Drop`."""


class Scorer(Plugin, ABC):
    """Rewards a generated reply, for evaluation."""

    @abstractmethod
    def score(self, record: dict[str, Any], reply: str) -> float:
        """`record` has the prompt as `messages`, and the held-out record's other keys, such as an answer."""


class Objective(Plugin, ABC):
    """What training minimises. Its module loads with the job file, so it imports torch only in `learner`."""

    lr: ClassVar[float | None] = None
    """Its own default for `train.lr`."""

    needs: ClassVar[frozenset[str]] = frozenset()
    """The keys of a batch that decide which kinds it can train."""

    @classmethod
    def metrics(cls, settings: Any) -> dict[str, Literal["higher", "lower"]]:
        """Those that its learner adds to `Scoring.units`, and which way is better. The first is the main."""
        return {"loss": "lower"}

    @classmethod
    def scoring_inputs(cls, settings: Any, folder: Path) -> object:
        """What decides a score besides the settings, the data and the model, such as a plugin's code."""
        return None

    @classmethod
    @abstractmethod
    def learner(cls, settings: Any, setup: Setup) -> Learner: ...
