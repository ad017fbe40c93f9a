"""Parts, which are the unit of caching and of parallel work, and the pieces that they are made of.

A source cuts its data into pieces, and `bundle_pieces` collects those into parts of about 2 MiB. Each step
then maps a part to a part. What is stored for a part depends only on the part's bytes, and not on where they
came from, so its cached results are found under any file name. Only `Part.origins` ties it to files.
"""

from collections.abc import Iterable, Iterator
from typing import Generic, Literal, NewType, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.store.hashing import DIGEST_SIZE, fingerprint
from headrace.strings.references import conceal

T = TypeVar("T")

PART_BYTES = 2 << 20
"""The size that a part aims for, unless its source sets `Source.part_bytes`."""
_MEAN_PIECES_PER_PART = 256
"""How many pieces a part has on average, if they are so small that their size does not end it first."""
SPLITS = (None, "train", "held_out")
"""The values of `Kind.side`. `RecordIndex.sides` stores positions in this tuple."""


class Piece(Struct, frozen=True):
    """Some complete records from one file, as bytes. `Source.cut` yields it, and `Source.read` parses it.

    Pieces are stored, and the later steps are cached by their content. So a piece must hold all that `read`
    needs, such as a table's header or a setting, and should hold no path or line number: those belong in its
    `Origin`. It should be about 2 MiB at most. Small pieces are bundled, so one for each file is fine.

    The constructor and both fields are stable.
    """

    format: str
    """A label that tells the source's `read` how to parse `data`. The engine does not interpret it."""
    data: bytes
    """The records, in any encoding that `read` understands."""


class Origin(Struct, frozen=True, array_like=True):
    """Where a piece starts in its source, so that messages and `headrace trace` can name each record.

    `Source.cut` yields one with each piece. It is not part of the piece's cache key. It is saved in the
    manifest, so it must hold no credentials.

        Origin("data.jsonl", 101).at(2)  # 'data.jsonl:103'
        Origin("data.parquet", 1, "row").at(2)  # 'data.parquet#3'
        Origin("song.mid", unit="file").at(0)  # 'song.mid'
        Origin("db/chats", unit="row", ids=("a7", "b9")).at(1)  # 'db/chats#b9'

    The constructor, all fields and `at` are stable. `may_contain` is the engine's, and may change.
    """

    file: str
    """The name of the file, table or collection, as users should see it."""
    first: int = 1
    """The number of the piece's first line or row within the file, counted from 1."""
    unit: Literal["line", "row", "file"] = "line"
    """What `first` counts. With "file", a record is named by its file alone."""
    ids: tuple[str, ...] = ()
    """For a piece of a database, the id of each record. If given, these replace the row numbers."""

    def at(self, offset: int) -> str:
        """Return the name of the record at `offset`, which counts lines or rows from 0 within the piece."""
        if self.unit == "file":
            return self.file
        if self.ids:
            return f"{self.file}#{self.ids[offset]}"
        return f"{self.file}{':' if self.unit == 'line' else '#'}{self.first + offset}"

    def may_contain(self, record: str) -> bool:
        """Return whether the record that `at` named `record` is in this file, and not before this piece."""
        position = record[len(self.file) + 1 :]
        if self.ids:
            is_in_range = position in self.ids
        else:
            is_in_range = position.isdecimal() and int(position) >= self.first
        return record == self.file or (record.startswith(self.file) and is_in_range)


Bundle = tuple[list[Origin], list[Piece]]
"""The pieces of one part, before it is stored."""


class Item(Struct, Generic[T], array_like=True, gc=False):
    """A record or a sample, as it is stored between two steps."""

    record: int
    """The number, within the part, of the source record that it came from."""
    value: T


class RecordIndex(Struct):
    """The position, hashes and split of every record of a part, valid or not, in order.

    The `parse` step writes it. It lets `select` deduplicate, split and count without reading any record.
    """

    pieces: list[int]
    """Each record's piece, as a position in `Part.origins`."""
    lines: list[int]
    """Each record's line or row within its piece, from 0."""
    identities: bytes
    """The hashes of `Kind.identity`, concatenated, `DIGEST_SIZE` bytes each. Zeros if it was not parsed."""
    split_keys: bytes
    """The hashes of each record's named group, or else of its `Kind.split_key`, or else its identity."""
    sides: bytes
    """One byte for each record: the position in `SPLITS` of the split that its own data assigns it to."""
    scores: list[float | None] = []
    """Each record's `Kind.score`. Empty if no record has one."""

    def held_out_mask(
        self, holdout_fraction: float, keys: NDArray[np.uint64] | None = None
    ) -> NDArray[np.bool_]:
        """Return whether each record is held out, shape `[records]`.

        Unless its data names a split, a record's split depends only on its key, by default the split key. So
        adding data moves no record, and a larger fraction holds out a superset.
        """
        if keys is None:
            keys = np.frombuffer(self.split_keys, "<u8")[::2]
        is_below = keys.astype(np.uint32) / 2**32 < holdout_fraction
        sides = np.frombuffer(self.sides, np.uint8)
        return np.where(sides > 0, sides == SPLITS.index("held_out"), is_below)

    def split_key(self, record: int) -> bytes:
        """Return one record's hash from `split_keys`."""
        return self.split_keys[record * DIGEST_SIZE : (record + 1) * DIGEST_SIZE]

    def identity(self, record: int) -> bytes:
        """Return one record's hash from `identities`."""
        return self.identities[record * DIGEST_SIZE : (record + 1) * DIGEST_SIZE]

    def origin(self, origins: list[Origin], record: int) -> str:
        """Return where a record came from, such as `data.jsonl:12`, given the part's `origins`."""
        return origins[self.pieces[record]].at(self.lines[record])


class RowIndex(Struct):
    """Copies of the three shard columns that `select` reads, so that it need not download the shard.

    Each field holds a little-endian uint32 for every row.
    """

    record: bytes
    length: bytes
    targets: bytes


class DropEntry(Struct, array_like=True):
    """A `Drop` that a step stored, for a record or for one of its samples."""

    record: int
    """The record's number within the part."""
    reason: str
    detail: str
    invalid: bool
    """Whether it was an `Invalid`."""


class Part(Struct, frozen=True):
    """A part after some of the steps. Its strings are names of objects in the store, or empty."""

    origins: list[Origin]
    """Where each of its pieces starts."""
    data: str
    """The last step's output: a list of `Piece` at first, then a list of `Item`, and finally a shard."""
    record_index: str = msgspec.field(name="ledger", default="")
    """Its `RecordIndex`, once it is parsed."""
    drops: tuple[str, ...] = ()
    """A list of `DropEntry` for each step that dropped something."""
    notes: dict[str, int] = {}
    """The notes of all steps so far, with their counts."""
    rows: str = ""
    """Its `RowIndex`, once `data` is a shard."""
    word_hashes: str = msgspec.field(name="prose", default="")
    """The hashes of its records' words, if the job looks for near duplicates or overlap."""
    topics: str = ""
    """Its `Topics`, once it is parsed, if its kind has conversations."""
    earlier_data: dict[str, str] = {}
    """By name of step, the `data` that the step was given."""
    built: bool = False
    """Whether this command built any step for it, instead of finding all of them cached."""


class Listing(Struct, frozen=True):
    """All parts of one source after some of the steps, and what is known about the source itself."""

    source: int
    """The source's position in `Job.inputs`."""
    parts: list[Part]
    notes: dict[str, int]
    """The notes that belong to no single part, such as skipped files."""
    complete: bool
    """False if only the first parts were read, as for `headrace inspect`."""
    marks: list[str] = []
    """The tags that say what the data is. See `SourceContext.marks`."""
    tables: dict[str, list[str]] = {}
    """By name, the Arrow files that stages made for the whole source. The manifest keeps them."""
    folders: dict[str, tuple[str, str]] = {}
    """For each `Origin.file`, its folder on disk, and the folder that paths in its records must stay in."""

    def with_parts(self, parts: list[Part]) -> "Listing":
        """Return a copy that has other parts."""
        return msgspec.structs.replace(self, parts=parts)


ListingRef = NewType("ListingRef", str)
"""The digest of a stored `Listing`. Tasks pass these to each other, since a listing can be large."""


def bundle_pieces(pieces: Iterable[tuple[Origin, Piece]], part_bytes: int | None = None) -> Iterator[Bundle]:
    """Yield the origins and pieces of each part. A large piece is a part by itself, and small ones share.

    This is content-defined chunking: a piece's hash decides whether its part ends after it. So adding a file
    among thousands changes the part that it falls in, and seldom another.
    """
    part_bytes = part_bytes or PART_BYTES
    origins: list[Origin] = []
    bundle: list[Piece] = []
    bundle_bytes = 0
    for origin, piece in pieces:
        is_large = len(piece.data) >= part_bytes // 2
        if bundle and is_large:
            yield origins, bundle
            origins, bundle, bundle_bytes = [], [], 0
        origins.append(origin)
        bundle.append(piece)
        bundle_bytes += len(piece.data)
        if is_large or bundle_bytes >= 2 * part_bytes or _is_boundary(piece, part_bytes):
            yield origins, bundle
            origins, bundle, bundle_bytes = [], [], 0
    if bundle:
        yield origins, bundle


def conceal_origins(origins: Iterable[Origin]) -> list[Origin]:
    """Return origins as a manifest may save them, since a file's name can hold the value of a reference."""
    return [msgspec.structs.replace(origin, file=conceal(origin.file)) for origin in origins]


def _is_boundary(piece: Piece, part_bytes: int) -> bool:
    """Return whether a part ends after this piece. The odds grow with its size, to average `part_bytes`."""
    probability = max(len(piece.data) / part_bytes, 1 / _MEAN_PIECES_PER_PART)
    return int.from_bytes(fingerprint(piece.data)[:4]) < probability * 2**32
