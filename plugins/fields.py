"""Opens a raw record for any kind: applies a source's `fields`, and counts the keys that go unread."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import TracebackType
from typing import Any, NamedTuple, Self

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_keys, describe_value, parse_text
from headrace.settings.base import suggest
from headrace.shards.accounting import Account, describe_missing_key
from headrace.shards.unread import NOTE_PREFIX, collect_paths
from headrace.strings.keys import follow_path, snake_case_keys


def check_fields(fields: dict[str, str], valid_names: Iterable[str]) -> dict[str, str]:
    """Return the `fields` setting, or raise `ValueError` if it maps a name that the kind does not have."""
    valid_names = list(dict.fromkeys([*valid_names, "group"]))
    for name in fields:
        if name not in valid_names:
            is_reversed = fields[name] in valid_names
            hint = "Write it as {the name here: your name}." if is_reversed else suggest(name, valid_names)
            raise ValueError(f"'{name}' is not a field. {hint}")
    return fields


def check_fields_present(fields: Mapping[str, str], account: Account) -> None:
    """Raise `JobError` if `fields` names a key that no record of the source has.

    Such a key is taken to be misspelt, even if the layout can do without it.
    """
    for name, path in fields.items():
        if account.notes.get(describe_missing_key(path, "fields"), 0) >= max(account.count_parsed(), 1):
            raise JobError(f"`fields` reads {name} from '{path}', and no record has that key.")


def require_object(raw: object) -> dict[str, Any]:
    """Return the raw record if it is a dictionary, or raise `Invalid`."""
    if not isinstance(raw, dict):
        raise Invalid("not an object", f"the record is {describe_value(raw)}")
    return raw


class _Shape(NamedTuple):
    """How `fields` applies to the records that have certain keys. Most records of a source share one."""

    own_keys: dict[str, str]
    """By each key of the opened record, the raw record's key that it takes its value from."""
    paths: dict[str, str]
    """The fields that name no key at the top of the record."""
    replaced: tuple[str, ...]
    """The record's own keys that are hidden, because they have the name of a field."""
    read_keys: frozenset[str]
    """The keys that `fields` names."""


@lru_cache(maxsize=256)
def _find_shape(keys: tuple[str, ...], fields: tuple[tuple[str, str], ...], has_group: bool) -> _Shape:
    own_keys = snake_case_keys(dict(zip(keys, keys, strict=True)))
    found = {name: follow_path(dict.fromkeys(keys), path)[0] for name, path in fields}
    applied = {name: key for name, key in found.items() if name != "group" or has_group}
    kept = {key: own for key, own in own_keys.items() if own not in applied.values()}
    # The fields come last. A scorer's record has its keys in this order, and it is part of an identity.
    mapped = kept | {name: key or "" for name, key in applied.items()}
    return _Shape(
        mapped,
        {name: path for name, path in fields if found[name] is None},
        tuple(own for key, own in kept.items() if key in applied),
        frozenset(filter(None, found.values())),
    )


class RawRecord(RawObject):
    """A whole raw record, with `fields` applied. Read it in a `with` block, which counts the unread keys.

    `fields` maps each of the kind's names to a key of the record, or to a path such as `data.0.text`. A
    missing value becomes None, and is counted in `notes`, so that a key that no record has can be reported.
    A mapped value that the block does not read makes the record invalid.

    `group` is left to `read_group`, and its key stays in the record, unless the kind's records `has_group`.
    """

    __slots__ = ("_notes", "_read_paths", "_shape", "fields")

    def __init__(
        self, raw: object, fields: Mapping[str, str], notes: Notes, *, has_group: bool = False
    ) -> None:
        self.source = source = raw if type(raw) is dict else require_object(raw)
        self.fields = fields
        self._notes = notes
        self._opened = []
        self._shape = shape = _find_shape(tuple(source), tuple(fields.items()) if fields else (), has_group)
        self._read_paths = shape.read_keys
        for key, own_key in shape.own_keys.items():
            self[key] = source.get(own_key) if own_key or key not in fields else None
        for name, path in shape.paths.items():
            self._follow(name, path, is_applied=name != "group" or has_group)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error_type is None and (self or self._opened or self._shape.replaced):
            self._count_unread()

    def spell(self, key: str) -> str:
        if key in self._shape.paths and key != "group":
            return follow_path(self.source, self.fields[key])[0] or self.fields[key]
        return self._shape.own_keys.get(key, key)

    def find_mapped_first(self, keys: Iterable[str]) -> str | None:
        """Return the first of some keys that has a value. One that `fields` maps comes before all others."""
        found = None
        for key in keys:
            if key in self and self[key] is not None:
                if key in self.fields:
                    return key
                found = found or key
        return found

    def describe(self) -> str:
        """List the keys as the user wrote them, for an error message."""
        return describe_keys(self.source)

    def _follow(self, name: str, path: str, *, is_applied: bool) -> None:
        """Apply a field whose path leads into the record, or nowhere."""
        spelling, value = follow_path(self.source, path)
        if is_applied:
            self[name] = value
            self._notes[describe_missing_key(path, "fields")] += spelling is None
        if spelling is not None:
            # A path that leads into a text cell reads that cell whole.
            cells = (key for key, cell in self.source.items() if isinstance(cell, str))
            self._read_paths |= {
                spelling,
                *(key for key in cells if spelling.startswith((f"{key}.", f"{key}["))),
            }

    def _count_unread(self) -> None:
        paths: set[str] = set()
        used = self._read_paths
        for key, value in self.items():
            if key in self.fields and key != "group":
                if value not in (None, "", []):
                    cause = f"`fields` reads {key} from '{self.spell(key)}', which its layout has no use for"
                    raise Invalid("field not used", f"{cause}; {self.describe()}")
            else:
                collect_paths(value, self._shape.own_keys.get(key, key), used, paths)
        for key in self._shape.replaced:
            collect_paths(self.source[key], key, used, paths)
        if self._opened:
            self.collect_unread_within("", used, paths)
        for path in paths:
            self._notes[f"{NOTE_PREFIX}{path or '(no name)'}"] += 1


def read_group(raw: object, fields: Mapping[str, str], notes: Notes) -> bytes | None:
    """Return the group that `fields` names for a raw record, as `Kind.named_group` does."""
    if "group" not in fields:
        return None
    spelling, group = follow_path(raw, fields["group"])
    notes[describe_missing_key(fields["group"], "fields")] += spelling is None
    if group in (None, ""):
        notes["records with no `group`, split by their content"] += 1
        return None
    return encode_group(group)


def encode_group(group: object) -> bytes:
    """Return a group's name as bytes, such that 1.0, 1 and "1" name the same group."""
    if isinstance(group, float) and group.is_integer():
        group = int(group)
    return parse_text(group, "`group`").encode()
