"""The contract of a source, which fetches raw records from files, a hub or a database."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from headrace.plugin.base import Notes, Plugin
from headrace.plugin.pieces import Edit, encode_piece, read_piece
from headrace.plugin.queue import Queue
from headrace.shards.parts import Origin, Piece
from headrace.store import Store


@dataclass(frozen=True)
class SourceContext:
    """What a source is given for one entry of the job's `sources`, and where it reports what it found."""

    path: str
    """The entry's `path`, with the values of any references."""
    folder: Path
    """The job file's folder, which relative paths start from."""
    store: Store
    """The job's store, in which a source may cache downloads."""
    notes: Notes
    """Where the source counts what it skipped or assumed."""
    marks: set[str] = field(default_factory=set)
    """Tags that the source adds to say what the data is, such as a collection with qrels. The kind chooses
    its stages by them."""
    folders: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each `Origin.file`, its folder on disk, and the folder that paths in its records must stay in."""


class Source(Plugin, ABC):
    """Fetches data and yields its raw records, usually as dictionaries.

    A subclass implements two methods. `cut` splits the data into pieces of bytes. It runs in the `download`
    task of every preparation, so it should be cheap. `read` parses one piece. It runs in pool workers, and
    only for pieces whose result is not cached.

        class Lines(Source):
            def cut(self, context):
                yield Origin(context.path), Piece("lines", (context.folder / context.path).read_bytes())

            @staticmethod
            def read(piece, notes):
                for number, line in enumerate(piece.data.decode().splitlines()):
                    yield number, {"text": line}

    A `JobError` ends the job. Any other exception is taken to be transient, and the task is retried.
    """

    schemes: ClassVar[tuple[str, ...]] = ()
    """The URL schemes that choose this source when the job has no `use`. A local path has the scheme ''."""

    general: ClassVar[bool] = True
    """Whether any kind can use it. If not, a kind's `source` or a job's `use` must name it."""

    part_bytes: ClassVar[int | None] = None
    """The size of its parts, in place of 2 MiB. Lower it if a byte costs far more work than one of text."""

    whole: ClassVar[bool] = False
    """Whether its pieces only make sense together, so that `inspect` and `init` must read all of them."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def check(self, context: SourceContext) -> None:
        """Raise `JobError` for a problem that shows without reading the data, such as a missing file.

        Commands call this before they start a Prefect server.
        """

    @abstractmethod
    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        """Yield the data in pieces of whole records, each with the file and line at which it starts.

        A piece should hold about 2 MiB at most. Pieces are cached by content, so equal data must give equal
        pieces, and appending to a file should change only its last piece.
        """

    @staticmethod
    @abstractmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        """Yield each record of a piece, after its line or row counted from 0 within the piece.

        For a record that cannot be parsed, yield an `Invalid` that says why, so that it is counted. The
        result may depend on the piece alone, so `cut` must put any setting that matters into the piece.
        """

    @classmethod
    def edit(cls, piece: Piece, edit: Edit) -> Piece:
        """Return the piece with each record replaced by what `edit` returns. Built-in plugins only.

        No byte of a record that was replaced may remain in it.
        """
        notes = Notes()
        records = [(line, raw, edit(line, raw)) for line, raw in read_piece(cls.read, piece, notes)]
        if all(raw is edited for _, raw, edited in records):
            return piece
        return encode_piece(((line, edited) for line, _, edited in records), notes)

    @classmethod
    def leases(cls, settings: Any) -> bool:
        """Return whether the records are leased from a queue and trained in rounds. Built-in plugins only.

        If so, `cut` yields the records that are waiting, and changes nothing.
        """
        return False

    def queue(self, context: SourceContext) -> Queue:
        """Return the queue to lease records from, if `leases` is true. Built-in plugins only."""
        raise NotImplementedError
