"""The `parse` step: turns the raw pieces of a part into validated records, and creates its `RecordIndex`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from gc import get_referents
from typing import Any, Self

from msgspec import Struct

from headrace.errors import Drop, Invalid, JobError
from headrace.job.job import Job, JobSource
from headrace.plugin import Converter, Kind, Notes, Source
from headrace.plugin.pieces import Records, read_piece
from headrace.plugin.registry import PluginRef
from headrace.settings.where import is_met
from headrace.shards.accounting import NOT_CHOSEN, describe_missing_key
from headrace.shards.parts import SPLITS, Item, Origin, Piece, RecordIndex
from headrace.steps.runner import PartContext, Step
from headrace.store import hashing
from headrace.strings.keys import follow_path

_ZERO_HASH = bytes(hashing.DIGEST_SIZE)
_CONTAINER_TYPES = (dict, list)
_LAYOUT_ERRORS = (LookupError, TypeError, ValueError, AttributeError)
"""What a converter raises on a record with an unexpected layout. Any other exception ends the job."""


@dataclass(frozen=True)
class Parse(Step):
    """The step that reads each raw record, applies `where` and the converter, and calls `Kind.parse`.

    Every record gets an entry in the record index, even one that is dropped, so that all can be accounted
    for. Later steps refer to a record by its position there.
    """

    name = "parse"
    version = 2
    reader: PluginRef[Source]
    converter: PluginRef[Converter] | None
    kind: PluginRef[Kind[Any, Any]]
    options: dict[str, Any]
    max_depth: int
    where: dict[str, Any]

    @classmethod
    def for_source(cls, job: Job, source: JobSource) -> Self:
        kind = job.kinds[source.kind]
        return cls(source.reader, source.converter, kind, source.options, source.max_depth, source.where)

    def settings(self) -> object:
        return (
            self.reader.code,
            self.converter and self.converter.cache_key,
            self.kind.code,
            self.options,
            self.max_depth,
            list(self.where.items()),
        )

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        options = kind.Options.model_validate(self.options)
        # Binding a class's method costs as much as most of these calls.
        parse, identify, find_group, find_key = kind.parse, kind.identity, kind.named_group, kind.split_key
        find_side, find_score, notes = kind.side, kind.score, context.notes
        lines: list[int] = []
        items, pieces, identities, split_keys, splits, scores = [], [], [], [], [], []
        for record_number, (piece_number, line, raw) in enumerate(self.read_records(context)):
            identity = split_key = _ZERO_HASH
            split = score = None
            try:
                if isinstance(raw, Drop):
                    raise raw
                record = parse(raw, options, notes)
                identity = split_key = hashing.fingerprint(identify(record))
                if (key := find_group(raw, options, notes) or find_key(record)) is not None:
                    split_key = hashing.fingerprint(key)
                split, score = find_side(record), find_score(record)
                items.append(Item(record_number, record))
            except Drop as drop:
                context.drop(record_number, drop)
            except RecursionError:
                context.drop(record_number, Invalid("nested too deeply"))
            except Exception as error:
                error.add_note(f"The record is {context.part.origins[piece_number].at(line)}.")
                raise
            pieces.append(piece_number)
            lines.append(line)
            identities.append(identity)
            split_keys.append(split_key)
            splits.append(SPLITS.index(split))
            scores.append(score)
        if scores.count(None) == len(scores):
            scores = []
        context.new_record_index = RecordIndex(
            pieces, lines, b"".join(identities), b"".join(split_keys), bytes(splits), scores
        )
        return context.store.put_value(items)

    def read_records(self, context: PartContext) -> Iterator[tuple[int, int, object]]:
        """Yield (piece number, line in the piece, raw record). A `Drop` stands for an unusable record."""
        for piece_number, piece in enumerate(context.store.get_value(context.part.data, list[Piece])):
            for line, raw in self._read_piece(context, piece_number, piece):
                yield piece_number, line, raw

    def _read_piece(
        self, context: PartContext, piece_number: int, piece: Piece
    ) -> Iterator[tuple[int, object]]:
        """Yield a piece's (line, raw record) pairs. A converter may make several records of one line."""
        records = read_piece(self.reader.plugin.read, piece, context.notes)
        # A copy gives each piece a converter of its own, whichever process has it.
        return replace(self).expand(records, context.notes, context.part.origins[piece_number])

    def expand(self, records: Records, notes: Notes, origin: Origin) -> Iterator[tuple[int, object]]:
        """Yield the input of `Kind.parse` for what a source has read: after `where` and the converter."""
        limit_depth, unbundle = self._limit_depth, self.kind.plugin.unbundle
        records = ((line, limit_depth(raw)) for line, raw in records)
        if self.converter is None:
            records = ((line, each) for line, raw in records for each in unbundle(raw) or (raw,))
        if self.where:
            records = ((line, self.choose(raw, notes)) for line, raw in records)
        if self.converter is None:
            yield from records
            return
        converter = self._converter
        outputs: list[object]
        for line, raw in records:
            try:
                outputs = [raw] if isinstance(raw, Drop) else list(converter.convert(raw))
            except Drop as drop:
                outputs = [drop]
            except _LAYOUT_ERRORS as error:
                outputs = [Invalid("converter failed", f"{type(error).__name__}: {error}")]
            except Exception as error:
                error.add_note(f"The record is {origin.at(line)}.")
                raise
            if not outputs:
                outputs = [Drop("removed by the converter")]
            for output in outputs:
                yield line, output

    @cached_property
    def _converter(self) -> Converter:
        assert self.converter is not None
        return self.converter.create()

    def choose(self, raw: object, notes: Notes) -> object:
        """Return `raw` if it meets the source's `where`, and else a `Drop` that says why not."""
        if isinstance(raw, Drop):
            return raw
        if isinstance(raw, Struct):
            raise JobError("where: it needs records with keys, which MIDI files and collections do not have.")
        drop = None
        for path, condition in self.where.items():
            spelling, value = follow_path(raw, path)
            notes[describe_missing_key(path, "where")] += spelling is None
            try:
                if drop is None and not is_met(condition, value):
                    detail = f"its `{spelling}` is {value!r:.80}" if spelling else f"it has no `{path}`"
                    drop = Drop(NOT_CHOSEN, detail)
            except ValueError as error:
                drop = Invalid("`where` cannot compare it", f"its `{spelling}` is {value!r:.80}, {error}")
        return drop or raw

    def _limit_depth(self, raw: object) -> object:
        """Return `raw`, or an `Invalid` if it nests dicts and lists more than `max_depth` levels deep."""
        # `get_referents` lists the children of all containers of a level in one call, without recursion.
        if type(raw) not in _CONTAINER_TYPES or (
            self.max_depth > 3 and not get_referents(*get_referents(*get_referents(*get_referents(raw))))
        ):
            return raw
        level = [raw]
        for _ in range(self.max_depth):
            level = [child for child in get_referents(*level) if type(child) in _CONTAINER_TYPES]
            if not level:
                return raw
        return Invalid("nested too deeply", f"it has more levels than `max_depth: {self.max_depth}`")
