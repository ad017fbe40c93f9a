"""`RawObject`: an object of a raw record, which knows the keys that reading it has not used."""

from collections.abc import Collection, Container, Iterable
from typing import Any

from headrace.plugin import Invalid
from headrace.plugins.values import describe_value, parse_text
from headrace.shards.unread import collect_paths
from headrace.strings.keys import snake_case_keys
from headrace.strings.literals import decode_cell


class RawObject(dict[str, Any]):
    """A shallow copy of a raw object, with its keys in snake case.

    A reader pops each key that it uses, and only looks at the others. What is left at the end is unread. A
    popped value counts as read as a whole, as a call's arguments are, unless it is opened in turn.
    """

    __slots__ = ("_key", "_opened", "_suffix", "source")

    def __init__(self, source: dict[str, Any], key: str = "", suffix: str = "") -> None:
        self.update(snake_case_keys(source))
        self.source = source
        """The object as the user wrote it."""
        self._key = key
        self._suffix = suffix
        self._opened: list[RawObject] = []

    def open(self, value: dict[str, Any], key: str, suffix: str = "") -> "RawObject":
        """Track an object that was popped under `key`. `suffix` is `[]` for an item of a list."""
        if isinstance(value, RawObject):  # an adapter has opened it already
            return value
        opened = RawObject(value, key, suffix)
        self._opened.append(opened)
        return opened

    def pop_text(self, key: str) -> str:
        """Pop a text, as `parse_text` reads it."""
        value = self.pop(key, None)
        if value is None or isinstance(value, str):
            return value or ""
        return parse_text(value, f"`{self.spell(key)}`")

    def pop_object(self, key: str) -> "RawObject":
        """Pop and open an object, which may be text. A missing one is empty, and any other is `Invalid`."""
        value = decode_cell(self.pop(key, None)) or {}
        if not isinstance(value, dict):
            raise Invalid("not an object", f"`{self.spell(key)}` is {describe_value(value)}")
        return self.open(value, key)

    def pop_objects(self, key: str) -> list["RawObject"]:
        """Pop and open a list of objects, as `pop_object` does."""
        values = decode_cell(self.pop(key, None)) or []
        if not (isinstance(values, list) and all(isinstance(value, dict) for value in values)):
            raise Invalid("not a list of objects", f"`{self.spell(key)}` is {describe_value(values)}")
        return [self.open(value, key, "[]") for value in values]

    def find(self, keys: Iterable[str]) -> str | None:
        """Return the first of some synonyms that has a value. Those that are null are read by this."""
        found = None
        for key in keys:
            if key in self:
                if self[key] is None:
                    del self[key]
                elif found is None:
                    found = key
        return found

    def pop_first(self, keys: Iterable[str]) -> Any:
        """Pop the first of some synonyms that has a value, or return None."""
        key = self.find(keys)
        return None if key is None else self.pop(key)

    def discard(self, *keys: str) -> None:
        """Read keys that only give the format its structure, such as ids and type tags."""
        for key in keys:
            if key in self and not isinstance(self[key], dict):
                del self[key]

    def discard_empty(self, *keys: str) -> None:
        """Read those of the keys that are null, false or empty, since they then say nothing."""
        for key in keys:
            if key in self and not self[key]:
                del self[key]

    def track_items(
        self, items: Iterable[dict[str, Any]], key: str, suffix: str, known: Collection[str]
    ) -> None:
        """Track many objects at once, of which the `known` keys have been read."""
        items = list(items)
        if not set(known).issuperset(set().union(*items)):
            for item in items:
                self.open({name: value for name, value in item.items() if name not in known}, key, suffix)

    def spell(self, key: str) -> str:
        """Return a key as the user wrote it."""
        if key in self.source:
            return key
        return dict(zip(snake_case_keys(self.source), self.source, strict=True)).get(key, key)

    def collect_unread_within(self, prefix: str, used: Container[str], paths: set[str]) -> None:
        """Add the paths of the unread keys in all opened objects to `paths`, except the `used` ones."""
        for opened in self._opened:
            if opened or opened._opened:
                path = f"{prefix}{self.spell(opened._key)}{opened._suffix}."
                for key, value in opened.items():
                    collect_paths(value, f"{path}{opened.spell(key)}", used, paths)
                opened.collect_unread_within(path, used, paths)
