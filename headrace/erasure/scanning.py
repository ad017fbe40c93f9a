"""Reads raw pieces for the records that `headrace erase` was asked about. It runs in pool workers."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from msgspec import Struct, structs

from headrace.errors import Drop
from headrace.plugin import Notes, Source
from headrace.plugin.pieces import SCALAR_TYPES, hash_raw
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import Origin, Piece
from headrace.steps.screen import Screen
from headrace.store import Store

_EXCERPT_CHARS = 160
_LONG_NUMBER = re.compile(r"\+?(?:[ ().-]*+[0-9]){7,}")


class Hit(NamedTuple):
    """A record that matches."""

    origin: Origin
    offset: int
    hashes: frozenset[str]
    excerpt: str
    texts: frozenset[str] = frozenset()
    """Those of the query's texts that it has."""

    @property
    def record(self) -> str:
        return self.origin.at(self.offset)


@dataclass(frozen=True)
class Query:
    """A record matches if it has one of the texts, is at one of the places, or has one of the hashes."""

    texts: tuple[str, ...] = ()
    places: frozenset[str] = frozenset()
    """Origins such as `data.jsonl:12`, or whole files."""
    hashes: frozenset[str] = frozenset()

    def find_texts(self, text: str) -> frozenset[str]:
        """Return which of `texts` a text has."""
        folded = _fold(text) if self.texts else ""
        return frozenset(wanted for wanted in self.texts if _compile(wanted).search(folded))

    def excerpt(self, text: str) -> str:
        """Return the start of a text, or if a match lies further on, what is around that."""
        folded, text = _fold(text), " ".join(text.split())
        match = next(filter(None, (_compile(wanted).search(folded) for wanted in self.texts)), None)
        start = match.start() - _EXCERPT_CHARS // 3 if match and match.end() > _EXCERPT_CHARS else 0
        end = max(start, 0) + _EXCERPT_CHARS
        return f"{'...' * (start > 0)}{text[max(start, 0) : end]}{'...' * (end < len(text))}"


@dataclass(frozen=True)
class Scanner:
    """Applies a query to the pieces of one source."""

    query: Query
    reader: PluginRef[Source]
    screen: Screen | None
    """That of the source as the job has it now. Without it, records are not parsed."""

    def scan(self, origins: list[Origin], pieces: list[Piece]) -> list[Hit]:
        # A copy, so that what the screen opens is not sent on with it.
        scanner = replace(self, screen=self.screen and replace(self.screen))
        return [hit for pair in zip(origins, pieces, strict=True) for hit in scanner._scan_piece(*pair)]

    def scan_stored(self, store: Store, origins: list[Origin], data: str) -> list[Hit]:
        return self.scan(origins, store.get_value(data, list[Piece]))

    def _scan_piece(self, origin: Origin, piece: Piece) -> list[Hit]:
        query, hits = self.query, []
        lines: list[bytes] = []

        def visit(line: int, raw: object) -> object:
            text = "\n".join(_iter_texts(raw))
            if isinstance(raw, Drop) and origin.unit == "line":  # it is unreadable, but its bytes are stored
                lines[:] = lines or piece.data.split(b"\n")
                text = b"".join(lines[line : line + 1]).decode(errors="replace")
            texts = query.find_texts(text)
            is_wanted = texts or not query.places.isdisjoint({origin.file, origin.at(line)})
            hashes = self._hash(raw, origin, line) if is_wanted or query.hashes else set()
            if is_wanted or hashes & query.hashes:
                shown = (
                    json.dumps(raw, ensure_ascii=False, default=str) if isinstance(raw, dict | list) else text
                )
                hits.append(Hit(origin, line, frozenset(hashes), query.excerpt(shown), texts))
            return raw

        if query.texts or query.hashes or any(place.startswith(origin.file) for place in query.places):
            self.reader.plugin.edit(piece, visit)
        return hits

    def _hash(self, raw: object, origin: Origin, line: int) -> set[str]:
        """Return the hashes by which screening would block a record: as it is, and once it is redacted."""
        if self.screen is None or isinstance(raw, Drop):
            return set(filter(None, [hash_raw(raw)]))
        hashes, filtered = self.screen.hash_record(raw, origin, line), self.screen.filter(raw, Notes())
        return hashes if filtered is raw else hashes | self.screen.hash_record(filtered, origin, line)


@cache
def _compile(wanted: str) -> re.Pattern[str]:
    """Match a text as it is, or as JSON escapes it. A long number matches however it is grouped."""
    spellings = {re.escape(_fold(each)) for each in (wanted, json.dumps(wanted)[1:-1])}
    if _LONG_NUMBER.fullmatch(wanted):
        spellings.add("[ ().-]{0,2}".join(re.findall("[0-9]", wanted)))
    return re.compile("|".join(sorted(spellings)))


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _iter_texts(value: object) -> Iterator[str]:
    """Yield the texts, numbers and keys of a raw record, at any depth."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, bytes):
            with suppress(UnicodeDecodeError):  # an image
                yield value.decode()
        elif isinstance(value, (str, int, float, *SCALAR_TYPES)):
            yield str(value)
        elif isinstance(value, dict):
            pending += reversed([each for pair in value.items() for each in pair])
        elif isinstance(value, list | tuple):
            pending += reversed(value)
        elif isinstance(value, Struct):
            pending += reversed(structs.astuple(value))
