"""Screening: takes erased records and personal data out of a source's pieces before they are first stored.

It is no `Step`, whose input would have to be in the store. The pieces go to the workers in memory, and only
the result is cached, under their digest.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from msgspec import Struct

from headrace.errors import Drop, HeadraceError, Invalid, JobError
from headrace.job.job import JobSource
from headrace.plugin import Notes
from headrace.plugin.pieces import hash_raw
from headrace.plugin.registry import PluginRef
from headrace.plugin.transform import RawFilter, RawFilterFunctions
from headrace.runs.erasures import read_erasures
from headrace.runs.history import history_of
from headrace.shards.accounting import ERASED, PERSONAL_DATA
from headrace.shards.parts import Bundle, Origin, Piece
from headrace.steps.parse import Parse
from headrace.store import Store
from headrace.store.hashing import digest, digest_value
from headrace.workspace import Workspace

ERASED_NOTE = "erased records that the source still holds"

_VERSION = 1


class Screened(Struct):
    """A part that has been screened and stored."""

    data: str
    notes: dict[str, int]
    """What was taken out. It is empty if nothing was."""


@dataclass(frozen=True)
class Screen:
    """What is taken out of one source. Like a step, it is sent to pool workers."""

    parse: Parse
    filters: tuple[PluginRef[RawFilter], ...]
    blocked: frozenset[str]
    """The results of `hash_record` for the erased records."""
    has_erasures: bool
    """An unreadable line has no hash, so after any erasure the text of none is stored."""

    @classmethod
    def for_source(cls, workspace: Workspace, source: JobSource) -> Self:
        job, erasures = workspace.job, read_erasures(history_of(workspace))
        blocked = frozenset(key for erasure in erasures for key in erasure.blocked)
        return cls(Parse.for_source(job, source), job.raw_filters, blocked, bool(erasures))

    @property
    def is_active(self) -> bool:
        return bool(self.filters or self.has_erasures)

    def apply(self, origin: Origin, piece: Piece, notes: Notes) -> Piece:
        """Return a piece without its blocked records, and with the others filtered."""
        return self.parse.reader.plugin.edit(piece, partial(self._screen_record, origin, notes))

    def hash_record(self, raw: object, origin: Origin, line: int) -> set[str]:
        """Return the hash of a raw record, and the identity of each record that is parsed from it.

        The identities find it again in another layout, or with other keys that are not read.
        """
        if isinstance(raw, Drop):
            return set()
        hashes = set(filter(None, [hash_raw(raw)]))
        kind = self.parse.kind.plugin
        for output in self._convert(raw, origin, line):
            with suppress(Drop, RecursionError, JobError):  # `parse` reports these
                hashes.add(digest(kind.identity(kind.parse(output, self._options, Notes()))))
        return hashes

    def filter(self, raw: object, notes: Notes) -> object:
        """Return `raw` itself, a filtered copy, or a `Drop`."""
        try:
            for functions in self._functions:
                raw = functions.filter(raw, notes)
        except Drop as drop:
            return drop
        except RecursionError:
            return Invalid("nested too deeply")
        return raw

    def _screen_record(self, origin: Origin, notes: Notes, line: int, raw: object) -> object:
        if isinstance(raw, Drop):  # a new one, so that its text, which cannot be checked, is not stored
            detail = raw.detail
            for functions in self._functions:
                detail = functions.clean(detail)
            notes["unreadable records, whose text is not stored"] += 1
            return (Invalid if isinstance(raw, Invalid) else Drop)(raw.reason, detail)
        if self._is_blocked(raw, origin, line):
            notes[ERASED_NOTE] += 1
            return Drop(ERASED)
        filtered = self.filter(raw, notes)
        if filtered is not raw and not isinstance(filtered, Drop):
            filtered = self._keep_choice(raw, filtered, origin.at(line))
            if self._is_blocked(filtered, origin, line):
                notes[ERASED_NOTE] += 1
                return Drop(ERASED)
        if self.parse.converter and self.filters and not isinstance(filtered, Drop):
            outputs = self._convert(filtered, origin, line)
            if any(functions.would_change(each) for each in outputs for functions in self._functions):
                notes["records whose personal data shows only after the converter"] += 1
                return Drop(PERSONAL_DATA, "it shows only after the converter, so it cannot be replaced")
        return filtered

    def _is_blocked(self, raw: object, origin: Origin, line: int) -> bool:
        return bool(self.blocked) and not self.blocked.isdisjoint(self.hash_record(raw, origin, line))

    def _keep_choice(self, raw: object, filtered: object, place: str) -> object:
        """Let `where` decide as it would on the record that was written."""
        if not self.parse.where:
            return filtered
        before, after = (self.parse.choose(each, Notes()) for each in (raw, filtered))
        if isinstance(after, Drop) and not isinstance(before, Drop):
            raise JobError(
                f"{place}: `where` asks for a value that is redacted. Add it to the filter's `allow`."
            )
        return type(before)(before.reason) if isinstance(before, Drop) and after is filtered else filtered

    def _convert(self, raw: object, origin: Origin, line: int) -> Iterator[object]:
        """Yield the input of `Kind.parse` for a raw record, whether or not `where` chooses it."""
        records = [(line, deepcopy(raw) if self.parse.converter else raw)]  # a converter may change it
        outputs = self._unchoosing.expand(records, Notes(), origin)
        return (output for _, output in outputs if not isinstance(output, Drop))

    @cached_property
    def _unchoosing(self) -> Parse:
        return replace(self.parse, where={})

    @cached_property
    def _options(self) -> object:
        return self.parse.kind.plugin.Options.model_validate(self.parse.options)

    @cached_property
    def _functions(self) -> list[RawFilterFunctions]:
        group = (self.parse.options.get("fields") or {}).get("group")
        join_keys = {"custom_id", *([group, group.rpartition(".")[2]] if group else [])}
        return [ref.create().open(ref.folder, join_keys) for ref in self.filters]


def screen_parts(
    workspace: Workspace, screen: Screen, bundles: Iterable[Bundle]
) -> Iterator[tuple[list[Origin], Screened]]:
    """Screen and store each part unless the result is cached, and yield that with its origins, in order."""
    store = workspace.store
    models = [ref.create().identify_model(ref.folder) for ref in screen.filters]
    filters = [ref.cache_key for ref in screen.filters]
    settings = digest_value(
        "screen", _VERSION, screen.parse.settings(), filters, models, sorted(screen.blocked)
    )
    for chunk in workspace.pool.split(bundles):
        keys = [
            digest_value(settings, [(each.format, digest(each.data)) for each in pieces])
            for _, pieces in chunk
        ]
        cached = store.map(partial(_get_cached, store), keys)
        calls = [
            (screen, store, key, *part) for key, part, hit in zip(keys, chunk, cached, strict=True) if not hit
        ]
        built = iter(list(workspace.pool.map(_screen_part, calls, "screen", runs_model=any(models))))
        for (origins, _), hit in zip(chunk, cached, strict=True):
            result = hit or next(built)
            if isinstance(result, HeadraceError):  # returned, so that the pool does not add its traceback
                raise result
            yield origins, result


def _get_cached(store: Store, key: str) -> Screened | None:
    screened = store.cache_get(key, Screened)
    return screened if screened and store.has(screened.data) else None


def _screen_part(
    screen: Screen, store: Store, key: str, origins: list[Origin], pieces: list[Piece]
) -> Screened | HeadraceError:
    screen, notes = replace(screen), Notes()  # a copy, so that what it opens is not sent on with it
    try:
        screened = [screen.apply(origin, piece, notes) for origin, piece in zip(origins, pieces, strict=True)]
    except HeadraceError as error:
        return error
    result = Screened(store.put_value(screened), dict(+notes))
    store.cache_put(key, result)
    return result
