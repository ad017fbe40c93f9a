"""Turns raw pieces into validated records, and opens the ledger that accounts for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from gc import get_referents
from typing import Any, Self

from headrace.errors import Drop, Invalid
from headrace.job.job import Job, JobSource
from headrace.plugin import Converter, Kind, Source
from headrace.plugin.registry import PluginRef
from headrace.shards.parts import SPLITS, Item, Piece, RecordIndex
from headrace.steps.runner import PartContext, Step
from headrace.store import hashing

_NO_HASH = bytes(hashing.DIGEST_SIZE)
_CONTAINERS = (dict, list)


@dataclass(frozen=True)
class Parse(Step):
    name = "parse"
    reader: PluginRef[Source]
    converter: PluginRef[Converter] | None
    kind: PluginRef[Kind[Any, Any]]
    options: dict[str, Any]
    max_depth: int

    @classmethod
    def of(cls, job: Job, source: JobSource) -> Self:
        return cls(source.reader, source.converter, job.kinds[source.kind], source.options, source.max_depth)

    def settings(self) -> object:
        return (
            self.reader.code,
            self.converter and self.converter.cache_key,
            self.kind.code,
            self.options,
            self.max_depth,
        )

    def build(self, context: PartContext) -> str:
        kind = self.kind.plugin
        options = kind.Options.model_validate(self.options)
        lines: list[int] = []
        items, pieces, identities, split_keys, sides, scores = [], [], [], [], [], []
        for number, line, raw in self.read(context):
            identity = split_key = _NO_HASH
            side = score = None
            try:
                if isinstance(raw, Drop):
                    raise raw
                record = kind.parse(raw, options, context.notes)
                identity = split_key = hashing.fingerprint(kind.identity(record))
                if (key := kind.split_key(record)) is not None:
                    split_key = hashing.fingerprint(key)
                side, score = kind.side(record), kind.score(record)
                items.append(Item(len(lines), record))
            except Drop as why:
                context.drop(len(lines), why)
            except RecursionError:
                context.drop(len(lines), Invalid("nested too deeply"))
            except Exception as error:
                error.add_note(f"The record is {context.part.origins[number].at(line)}.")
                raise
            pieces.append(number)
            lines.append(line)
            identities.append(identity)
            split_keys.append(split_key)
            sides.append(SPLITS.index(side))
            scores.append(score)
        scores = scores if scores.count(None) < len(scores) else []
        context.new_record_index = RecordIndex(
            pieces, lines, b"".join(identities), b"".join(split_keys), bytes(sides), scores
        )
        return context.store.put_value(items)

    def read(self, context: PartContext) -> Iterator[tuple[int, int, object]]:
        """Each raw record or `Drop`, after its piece and line."""
        for number, piece in enumerate(context.store.get_value(context.part.data, list[Piece])):
            for line, raw in self._read(context, number, piece):
                yield number, line, raw

    def _read(self, context: PartContext, number: int, piece: Piece) -> Iterator[tuple[int, object]]:
        records = ((line, self._bounded(raw)) for line, raw in self.reader.plugin.read(piece, context.notes))
        if self.converter is None:
            yield from records
            return
        converter = self.converter.create()
        made: list[object]
        for line, raw in records:
            try:
                made = [raw] if isinstance(raw, Drop) else list(converter.convert(raw))
            except Drop as why:
                made = [why]
            except (
                LookupError,
                TypeError,
                ValueError,
                AttributeError,
            ) as error:  # the record has another shape
                made = [Invalid("converter failed", f"{type(error).__name__}: {error}")]
            except Exception as error:
                error.add_note(f"The record is {context.part.origins[number].at(line)}.")
                raise
            yield from ((line, each) for each in made or [Drop("removed by the converter")])

    def _bounded(self, raw: object) -> object:
        level = [raw] if type(raw) in _CONTAINERS else []
        for _ in range(self.max_depth):
            if not (level := [each for each in get_referents(*level) if type(each) in _CONTAINERS]):
                return raw
        return Invalid("nested too deeply", f"it has more levels than `max_depth: {self.max_depth}`")
