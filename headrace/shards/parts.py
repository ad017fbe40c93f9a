"""Parts: the unit of caching and of parallel work.

What is stored for a part depends on its own bytes alone. `Part.origins` ties it to files and lines.
"""

from collections.abc import Iterable, Iterator
from typing import Generic, Literal, NewType, TypeVar

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from headrace.store.hashing import DIGEST_SIZE, fingerprint

T = TypeVar("T")

PART_BYTES = 2 << 20
_PIECES_PER_PART = 256
SPLITS = (None, "train", "held_out")


class Piece(Struct, frozen=True):
    """Whole records from one file, in a format that their source can read."""

    format: str
    data: bytes


class Origin(Struct, frozen=True, array_like=True):
    """Where a piece starts."""

    file: str
    first: int = 1
    unit: Literal["line", "row", "file"] = "line"
    ids: tuple[str, ...] = ()
    """For a piece of a database, the id of each record."""

    def at(self, offset: int) -> str:
        if self.unit == "file":
            return self.file
        if self.ids:
            return f"{self.file}#{self.ids[offset]}"
        return f"{self.file}{':' if self.unit == 'line' else '#'}{self.first + offset}"

    def may_hold(self, record: str) -> bool:
        """Whether the record with that origin is in the same file, and not before this piece."""
        place = record[len(self.file) + 1 :]
        later = place in self.ids if self.ids else place.isdecimal() and int(place) >= self.first
        return record == self.file or (record.startswith(self.file) and later)


class Item(Struct, Generic[T], array_like=True, gc=False):
    """A record or sample between two steps, with the number, within the part, of its source record."""

    record: int
    value: T


class RecordIndex(Struct):
    """Every record that a part held, valid or not, in order. Hashes are joined, `SIZE` bytes each."""

    pieces: list[int]
    lines: list[int]
    identities: bytes
    split_keys: bytes
    sides: bytes
    """A byte for each: the place in `SIDES` of the split that it came with."""
    scores: list[float | None] = []
    """Each one's `Kind.score`, or nothing if none has one."""

    def held_out(self, share: float) -> NDArray[np.bool_]:
        """A record's side depends on its own key alone, and a larger share holds out a superset."""
        keys: NDArray[np.uint32] = np.frombuffer(self.split_keys, "<u4")[::4]
        sides = np.frombuffer(self.sides, np.uint8)
        return np.where(sides > 0, sides == SPLITS.index("held_out"), keys / 2**32 < share)

    def split_key(self, record: int) -> bytes:
        return self.split_keys[record * DIGEST_SIZE : (record + 1) * DIGEST_SIZE]

    def identity(self, record: int) -> bytes:
        return self.identities[record * DIGEST_SIZE : (record + 1) * DIGEST_SIZE]

    def origin(self, origins: list[Origin], record: int) -> str:
        return origins[self.pieces[record]].at(self.lines[record])


class RowIndex(Struct):
    """What `select` needs of a shard, so that it does not fetch it. Each holds a `<u4` for every row."""

    record: bytes
    length: bytes
    targets: bytes


class DropEntry(Struct, array_like=True):
    record: int
    reason: str
    detail: str
    invalid: bool


class Part(Struct, frozen=True):
    """A part after some of the steps. The strings name files in the store."""

    origins: list[Origin]
    data: str
    record_index: str = msgspec.field(name="ledger", default="")
    drops: tuple[str, ...] = ()
    notes: dict[str, int] = {}
    rows: str = ""
    """Once `data` is a shard, its `RowIndex`."""
    word_hashes: str = msgspec.field(name="prose", default="")
    """Its records' words, if the job compares them."""
    built: bool = False
    """Whether this run did any step for it."""


class Listing(Struct, frozen=True):
    """The parts of one source. Tasks hand each other its digest."""

    source: int
    parts: list[Part]
    notes: dict[str, int]
    complete: bool
    marks: list[str] = []
    tables: dict[str, list[str]] = {}
    """Arrow files that stages made for the whole source, by name. The manifest keeps them."""
    folders: dict[str, tuple[str, str]] = {}
    """As in `SourceContext`."""

    def with_parts(self, parts: list[Part]) -> "Listing":
        return msgspec.structs.replace(self, parts=parts)


ListingRef = NewType("ListingRef", str)
"""The digest of a stored `Listing`. Tasks pass these to each other, since a listing can be large."""


def bundle_pieces(
    pieces: Iterable[tuple[Origin, Piece]], part_bytes: int | None = None
) -> Iterator[tuple[list[Origin], list[Piece]]]:
    """Gives each large piece a part of its own, and lets small ones share.

    A piece's content decides whether its part ends after it, so a file that is added among thousands
    changes the part that it falls in, and seldom another.
    """
    origins: list[Origin] = []
    held: list[Piece] = []
    size, part_bytes = 0, part_bytes or PART_BYTES
    for origin, piece in pieces:
        large = len(piece.data) >= part_bytes // 2
        if held and large:
            yield origins, held
            origins, held, size = [], [], 0
        origins.append(origin)
        held.append(piece)
        size += len(piece.data)
        if large or size >= 2 * part_bytes or _ends_part(piece, part_bytes):
            yield origins, held
            origins, held, size = [], [], 0
    if held:
        yield origins, held


def _ends_part(piece: Piece, part_bytes: int) -> bool:
    chance = max(len(piece.data) / part_bytes, 1 / _PIECES_PER_PART)
    return int.from_bytes(fingerprint(piece.data)[:4]) < chance * 2**32
