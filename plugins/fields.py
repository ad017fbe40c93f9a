"""Opens a raw record for any kind: applies a source's `fields`, and counts the keys that go unread."""

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Self

from headrace.errors import JobError
from headrace.plugin import Invalid, Notes
from headrace.plugins.raw import RawObject
from headrace.plugins.values import describe_keys, describe_value, parse_text
from headrace.settings.base import suggest
from headrace.shards.accounting import Account, describe_missing_key
from headrace.shards.unread import NOTE_PREFIX, iter_paths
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


class RawRecord(RawObject):
    """A whole raw record, with `fields` applied. Read it in a `with` block, which counts the unread keys.

    `fields` maps each of the kind's names to a key of the record, or to a path such as `data.0.text`. A
    missing value becomes None, and is counted in `notes`, so that a key that no record has can be reported.
    A mapped value that the block does not read makes the record invalid.

    `group` is left to `read_group`, and its key stays in the record, unless the kind's records `has_group`.
    """

    __slots__ = ("_notes", "_replaced", "_spellings", "fields")

    def __init__(
        self, raw: object, fields: Mapping[str, str], notes: Notes, *, has_group: bool = False
    ) -> None:
        super().__init__(require_object(raw))
        self.fields = fields
        self._notes = notes
        self._spellings: dict[str, str] = {}
        """By mapped name, its path as the record spells it."""
        self._replaced: dict[str, Any] = {}
        """The record's own keys that have the name of a mapped one."""
        if fields:
            self._apply_fields(has_group)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error_type is None and (self._replaced or self.has_unread()):
            self._count_unread()

    def spell(self, key: str) -> str:
        return self._spellings.get(key) or self.fields.get(key) or super().spell(key)

    def describe(self) -> str:
        """List the keys as the user wrote them, for an error message."""
        return describe_keys(self.source)

    def _apply_fields(self, has_group: bool) -> None:
        values = {}
        for name, path in self.fields.items():
            spelling, value = follow_path(self.source, path)
            if spelling is not None:
                self._spellings[name] = spelling
            if name != "group" or has_group:
                values[name] = value
        missing = {self.fields[name] for name in values if name not in self._spellings}
        self._notes.update(describe_missing_key(path, "fields") for path in missing)
        moved = {self._spellings.get(name) for name in values}
        for key, own_key in zip(snake_case_keys(self.source), self.source, strict=True):
            if own_key in moved:
                del self[key]
            elif key in values:
                self._replaced[own_key] = self[key]
        self.update(values)

    def _count_unread(self) -> None:
        for name in self.fields.keys() & self.keys() - {"group"}:
            if self.pop(name) not in (None, "", []):
                cause = f"`fields` reads {name} from '{self.spell(name)}', which its layout has no use for"
                raise Invalid("field not used", f"{cause}; {self.describe()}")
        if "group" in self.fields and "group" in self:
            self._replaced[super().spell("group")] = self.pop("group")
        used = set(self._spellings.values())
        cells = [key for key, value in self.source.items() if isinstance(value, str)]  # a path may enter one
        used |= {key for key in cells for path in used if path.startswith((f"{key}.", f"{key}["))}
        paths = set(self.iter_unread("", used))
        paths.update(path for key, value in self._replaced.items() for path in iter_paths(value, key, used))
        for path in paths:
            self._notes[NOTE_PREFIX + path] += 1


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
