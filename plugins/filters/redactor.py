"""Replaces the personal data of a raw record with placeholders, one for each value."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import msgspec

from headrace.plugin import Drop, Notes
from headrace.plugins.filters.detectors import Sketch, Span
from headrace.plugins.filters.raw_texts import TextMapper
from headrace.shards.accounting import PERSONAL_DATA
from headrace.store.hashing import digest
from headrace.strings.keys import to_snake_case

CHANGED_NOTE = "records with personal data, redacted"
VALUE_NOTE = "redacted: "
"""With a type's name after it, the note that counts that type's values."""

_PLACEHOLDER = re.compile(r"\[\w+_[0-9]+\]")
_WORD = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]")
_ESCAPE = re.compile(r"\\[nrt]")
"""As in a cell that holds a Python literal. Its letter is no part of the word that follows."""


class DataType(NamedTuple):
    """One type of personal data."""

    name: str
    find: Callable[[str], Iterable[Span]]
    may_occur: Callable[[Sketch], bool] | None = None
    """None if no test can rule it out."""
    normalize: Callable[[str], str] = str.casefold
    """Gives the same for all spellings of a value."""
    reads_key: bool = False
    """Whether `find` gets the text after its key, as in `phone: 5550123`."""


class _Found(NamedTuple):
    start: int
    end: int
    type: DataType


class Redactor:
    """The functions of the `redact` filter. Where two `types` overlap, the earlier one has the text."""

    def __init__(
        self, types: Sequence[DataType], allowed: Collection[str], join_keys: Collection[str], *, drops: bool
    ) -> None:
        self._types = types
        self._can_rule_out = all(each.may_occur for each in types)
        self._allowed = {each.name: {each.normalize(value) for value in allowed} for each in types}
        self._join_keys = set(map(to_snake_case, join_keys))
        self._drops = drops

    def filter(self, raw: object, notes: Notes) -> object:
        found = self._find_all(raw)
        if not found:
            return raw
        values = {
            text[each.start : each.end]: each.type for (text, _), spans in found.items() for each in spans
        }
        counts = Counter(
            name for name, _ in {(each.name, each.normalize(value)) for value, each in values.items()}
        )
        if self._drops:
            notes["records with personal data, dropped"] += 1
            raise Drop(PERSONAL_DATA, ", ".join(sorted(counts)))
        mapper = TextMapper(
            _Replacer(found, values, self._join_keys, set(_PLACEHOLDER.findall(str(raw)))).replace
        )
        redacted = mapper.map(raw)
        notes.update(
            {CHANGED_NOTE: 1, **{VALUE_NOTE + name: count for name, count in sorted(counts.items())}}
        )
        notes["redacted records whose sampled tokens and logprobs are removed"] += mapper.has_met_tokens
        return redacted

    def clean(self, text: str) -> str:
        return _substitute(text, self.find(text), lambda each: f"[{each.type.name.upper()}]")

    def would_change(self, raw: object) -> bool:
        # A model may find another name in a text whose names it has been through.
        return any(each.type.name != "name" for spans in self._find_all(raw).values() for each in spans)

    def find(self, text: str, key: str = "") -> list[_Found]:
        """Return the personal data in a text that stands under `key`, in order."""
        sketch = Sketch(text.encode(errors="replace"))
        found: list[_Found] = []
        if self._can_rule_out and not sketch:
            return found
        is_taken = bytearray(len(text))
        for data_type in (each for each in self._types if not each.may_occur or each.may_occur(sketch)):
            lead = f"{to_snake_case(key).replace('_', ' ')}: " if key and data_type.reads_key else ""
            for start, end in data_type.find(lead + _ESCAPE.sub("  ", text)):
                start, end = start - len(lead), end - len(lead)
                if 0 <= start < end and is_taken.find(1, start, end) < 0:
                    is_taken[start:end] = b"\1" * (end - start)
                    if data_type.normalize(text[start:end]) not in self._allowed[data_type.name]:
                        found.append(_Found(start, end, data_type))
        return sorted(found, key=lambda each: each.start)

    def _find_all(self, raw: object) -> dict[tuple[str, str], list[_Found]]:
        """Return what there is in each text of a record that has any, by the text and its key."""
        if self._can_rule_out and type(raw) is dict and not _may_hold(raw):
            return {}
        found, find = {}, cache(self.find)

        def collect(text: str, key: str) -> str:
            if spans := find(text, key):
                found[text, key] = spans
            return text

        TextMapper(collect).map(raw)
        return found


def _may_hold(raw: object) -> bool:
    try:
        return bool(Sketch(msgspec.json.encode(raw)))  # bytes are encoded as base64, which is one long word
    except TypeError:
        return True


class _Replacer:
    """Numbers the values of one record. One that a word nearby gave away also goes where it has none."""

    def __init__(
        self,
        found: Mapping[tuple[str, str], list[_Found]],
        values: Mapping[str, DataType],
        join_keys: Collection[str],
        taken: Collection[str],
    ) -> None:
        self._taken = taken
        """The placeholders that the record has already."""
        self._found = found
        self._values = {
            value: each for value, each in values.items() if each.reads_key or each.name == "name"
        }
        """Those that another place in the record may not give away."""
        self._by_first_word: dict[str, list[str]] = {}
        for value in self._values:
            self._by_first_word.setdefault("".join(_WORD.findall(value)[:1]), []).append(value)
        self._join_keys = join_keys
        self._placeholders: dict[tuple[str, str], str] = {}
        self._counts = Counter[str]()

    def replace(self, text: str, key: str) -> str:
        is_join_key = to_snake_case(key) in self._join_keys
        spans = sorted(self._list_spans(text, key), key=lambda each: each.start)
        return _substitute(
            text,
            spans,
            lambda each: self._name(each.type, text[each.start : each.end], is_join_key=is_join_key),
        )

    def _list_spans(self, text: str, key: str) -> list[_Found]:
        spans = list(self._found.get((text, key), ()))
        if not self._values:
            return spans
        rest = _blank(_ESCAPE.sub("  ", text), spans)
        candidates = {
            value for word in set(_WORD.findall(rest)) for value in self._by_first_word.get(word, ())
        }
        for value in sorted(
            (value for value in candidates if value in rest), key=lambda each: (-len(each), each)
        ):
            pattern = rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"
            more = [_Found(*match.span(), self._values[value]) for match in re.finditer(pattern, rest)]
            spans, rest = spans + more, _blank(rest, more)
        return spans

    def _name(self, data_type: DataType, text: str, *, is_join_key: bool) -> str:
        label, value = data_type.name.upper(), data_type.normalize(text)
        if is_join_key:  # numbers count within a record, so they would put all records in one group
            return f"[{label}_{digest(value.encode())[:12]}]"
        while (label, value) not in self._placeholders:
            self._counts[label] += 1
            if (placeholder := f"[{label}_{self._counts[label]}]") not in self._taken:
                self._placeholders[label, value] = placeholder
        return self._placeholders[label, value]


def _blank(text: str, spans: Sequence[_Found]) -> str:
    return _substitute(text, spans, lambda each: "\0" * (each.end - each.start))


def _substitute(text: str, spans: Sequence[_Found], create: Callable[[_Found], str]) -> str:
    """Return a text with what `create` gives in place of some spans, which are in order."""
    pieces: list[str] = []
    position = 0
    for span in spans:
        pieces += text[position : span.start], create(span)
        position = span.end
    return "".join([*pieces, text[position:]])
