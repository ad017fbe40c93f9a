"""The argument and the result of `Kind.recognise`, by which `headrace init` drafts a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Peek:
    """What `headrace init` shows a kind: the first records of a file, or the marks of a whole path."""

    name: str
    """The file's name, or the path as it was given."""
    records: Sequence[object] = ()
    """Up to 200 raw records from the start of the file. It is empty if `marks` is set."""
    marks: frozenset[str] = frozenset()
    """The `SourceContext.marks` that the kind's own source plugin set when it read the path."""


@dataclass(frozen=True)
class Remedy:
    """A fix that `init` tries if the drafted job fails with an error that mentions `key`.

    It writes a file beside the job, and sets `key` to that file's name.
    """

    key: str
    """The top-level job key to set."""
    file: str
    """The name of the file to write. An existing file is left as it is."""
    content: str
    """The file's text."""
    remark: str
    """A sentence that tells the user what was done."""


@dataclass(frozen=True)
class Guess:
    """A kind's proposal for how to train on a file."""

    certainty: int
    """How sure the kind is. The highest wins: 0 means possible, 1 plain text, 2 chats, and more means rarer
    keys."""
    model: str
    """The hub name of a small model to start with."""
    source: Mapping[str, Any] = field(default_factory=dict)
    """Keys to add to the file's entry in `sources`, such as `fields`."""
    job: Mapping[str, Any] = field(default_factory=dict)
    """Keys to add at the top of the job."""
    cuts: bool = False
    """Whether what exceeds the recipe's `seq_len` is truncated, and not continued in another sample. If so,
    `init` measures the data to choose `seq_len`."""
    remedy: Remedy | None = None
    """What to try if that measurement fails."""
    remark: str = ""
    """A sentence for `init` to print about the file."""
    demands: int = 0
    """How much the data asks of the model, such as vision. Among equally certain guesses, the model of the
    highest is used for all files."""
    scorers: Sequence[str] = ()
    """The scorers that suit the file's replies. The job gets those that all files of its kind propose."""
    lr: float | None = None
    """A good peak learning rate for a pretrained model of 135M parameters, which `init` scales to the size of
    the job's model. None leaves the objective's default."""
    samples_per_step: int = 16
    """A good number of samples for one step, on a few thousand samples. `init` raises it for more data."""
    epochs: int = 3
    """A good number of passes over a few thousand samples. `init` lowers it for more data."""
