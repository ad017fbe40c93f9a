"""What `headrace init` shows a kind, and what the kind makes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Peek:
    """The first raw records of a file. Or, of a whole path, only the marks that the kind's own source set."""

    name: str
    records: Sequence[object] = ()
    marks: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Remedy:
    """What to try if the job fails as it is: a key, which names a file to write beside the job."""

    key: str
    file: str
    content: str
    remark: str


@dataclass(frozen=True)
class Guess:
    certainty: int
    """The highest wins: 0 if it is only possible, 1 for plain text, 2 for chats, and more for rarer keys."""
    model: str
    """A small one to begin with."""
    source: Mapping[str, Any] = field(default_factory=dict)
    job: Mapping[str, Any] = field(default_factory=dict)
    """Keys for the source, and for the top of the job."""
    cuts: bool = False
    """Whether what is longer than the recipe's `seq_len` is lost, and not continued in another sample."""
    remedy: Remedy | None = None
    remark: str = ""
    demands: int = 0
    """Of a kind's guesses for several files, the model of the highest serves all."""
