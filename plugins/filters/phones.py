"""Finds phone numbers. They have no checksum, so a number needs a telling form, or a telling word nearby."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from headrace.plugins.filters.detectors import Span, has_word_near, to_digits

_GAP = "[ .\u00a0\u2010-\u2013-]"
_CANDIDATE = re.compile(
    r"(?<![A-Za-z0-9_$€£#])(?<![0-9][.:-])"
    rf"(?P<number>\+?(?:\(\+?[0-9]{{1,5}}\){_GAP}?)?[0-9]{{1,15}}"
    rf"(?:(?:{_GAP}|/(?=[0-9]{{5}})|{_GAP}?\([0-9]{{1,5}}\){_GAP}?)[0-9]{{1,10}}){{0,6}})"
    r"(?: ?(?:x|ext\.? ?)[0-9]{1,6})?(?![A-Za-z0-9_%]|[.:-][0-9])"
)
_WORDS = re.compile(
    r"phone|\b(?:tel|mob|cell|fax|call|dial|ring|sms|whatsapp|hotline|landline|contact|reach)"
    r"(?:ile|ed|ing|s|efono?|éfono)?\b|\b(?:text|messag)(?:e|es|ing)? (?:me|us|to|on|at)\b"
    r"|\bmy (?:new )?number|voicemail|\b(?:answer|answering|pick up|picking up) (?:at|on)\b",
    re.IGNORECASE,
)
_LABEL_AFTER = re.compile(
    r"(?<=\d)[ (-]{1,2}(?:mobile|cell|office|home|work|fax|phone|is my (?:\w+ )?number)\b", re.IGNORECASE
)
_OTHER_NUMBER = re.compile(
    r"\b(?:order|invoice|account|isbn|ticket|tracking|serial|reference|id|license|licence|zip|code)"
    r"(?:[ _]?(?:number|no|id))?(?: is)?\W{0,5}$",
    re.IGNORECASE,
)
_NORTH_AMERICAN = re.compile(
    rf"(?:(?:\+|00)?1{_GAP}?)?(?:\([0-9]{{3}}\){_GAP}?|[0-9]{{3}}[.\u2010-\u2013-])[0-9]{{3}}{_GAP}[0-9]{{4}}"
)
_WITH_AREA_CODE = re.compile(rf"(?:\([0-9]{{2,5}}\){_GAP}?|0[1-9][0-9]{{0,3}}(?:{_GAP}|/))[0-9]{{2}}.*")
_TWO_GROUPS = re.compile(r"[0-9]+\D[0-9]+")  # such as the hours 0900-1700
_SINGLE_DIGITS = re.compile(r"(?:[0-9]\D)+[0-9]")
_DATE_OR_DECIMAL = re.compile(
    r"(?:19|20)[0-9]{2}([./-])[01]?[0-9]\1[0-3]?[0-9](?: .*)?"
    r"|[0-3]?[0-9]([./-])[0-3]?[0-9]\2(?:19|20)[0-9]{2}(?: .*)?"
    r"|(?:19|20)[0-9]{2}[\u2013-](?:19|20)[0-9]{2}"
    r"|(?:[0-9]+ )?[0-9]+\.[0-9]+(?: [0-9.]+)*|[1-9][0-9]{0,2}(?:[ .]?000)+"
)
_ARITHMETIC_BEFORE = re.compile(r"(?:[0-9)] ?[=*/x+]|[0-9] [\u2013-]|<<|>>|####|[$€£]) ?$")
_ARITHMETIC_AFTER = re.compile(
    r"\)? ?(?:[=*+]|[/x\u2013-] ?[$(]?[0-9]{1,4}\b(?![ .-][0-9]{2})) ?[$<(0-9 ]|>>"
)


def find_phones(text: str, regions: Sequence[str]) -> Iterator[Span]:
    """Yield the phone numbers. `regions` are the countries whose national numbers need no word nearby."""
    for match in _CANDIDATE.finditer(text):
        number = match["number"]
        if len(to_digits(number)) < 7 or _DATE_OR_DECIMAL.fullmatch(number):
            continue
        if _is_arithmetic(text, match):
            continue
        if len(to_digits(number)) <= 15 and _is_phone(number, text, match, regions):
            yield match.span()
        else:  # other numbers may stand beside it
            yield from _find_within(text, match.span(), regions)


def _is_arithmetic(text: str, match: re.Match[str]) -> bool:
    if match["number"].startswith("+") or _NORTH_AMERICAN.fullmatch(match["number"]):
        return text[match.end() : match.end() + 2].strip().startswith("=")
    return has_word_near(_ARITHMETIC_BEFORE, text, match) or bool(_ARITHMETIC_AFTER.match(text, match.end()))


def _is_phone(number: str, text: str, match: re.Match[str], regions: Sequence[str]) -> bool:
    import phonenumbers

    if number.lstrip("(").startswith("+"):
        return phonenumbers.is_possible_number_string(number, "ZZ") or has_word_near(_WORDS, text, match)
    if has_word_near(_OTHER_NUMBER, text, match):
        return False
    if _NORTH_AMERICAN.fullmatch(number) or has_word_near(_WORDS, text, match):
        return True
    if _LABEL_AFTER.match(text, match.end()):
        return True
    if (
        _WITH_AREA_CODE.fullmatch(number)
        and 8 + bool(_TWO_GROUPS.fullmatch(number)) <= len(to_digits(number)) <= 12
    ):
        return True
    if number.isdecimal():  # an amount has no zero in front
        return number.startswith("0") and any(_is_assigned(number, region) for region in regions)
    fitting = [region for region in regions if len(to_digits(number)) in _list_lengths(region)]
    return not _SINGLE_DIGITS.fullmatch(number) and any(_find_valid(number, fitting))


@cache
def _list_lengths(region: str) -> set[int]:
    """Return how many digits a region's landline and mobile numbers have, with or without a prefix.

    This spares most candidates the far slower check of whether they are assigned.
    """
    from phonenumbers import PhoneMetadata

    metadata: Any = PhoneMetadata.metadata_for_region(region)
    lengths = {*metadata.fixed_line.possible_length, *metadata.mobile.possible_length}
    prefixes = "", metadata.national_prefix or "", str(metadata.country_code), f"00{metadata.country_code}"
    return {length + len(prefix) for length in lengths for prefix in prefixes}


def _is_assigned(digits: str, region: str) -> bool:
    import phonenumbers

    with suppress(phonenumbers.NumberParseException):
        return phonenumbers.is_valid_number(phonenumbers.parse(digits, region))
    return False


def _find_within(text: str, span: Span, regions: Sequence[str]) -> Iterator[Span]:
    start, end = span
    if " " in text[start:end] and re.search("[0-9]{3}", text[start:end]):
        spans = [match.span() for match in _NORTH_AMERICAN.finditer(text[start:end])]
        yield from ((start + a, start + b) for a, b in spans or _find_valid(text[start:end], regions))


def _find_valid(text: str, regions: Sequence[str]) -> Iterator[Span]:
    """Yield the numbers that are assigned in one of the regions, and are grouped as is usual there."""
    import phonenumbers

    for region in regions:
        matches = phonenumbers.PhoneNumberMatcher(text, region, phonenumbers.Leniency.EXACT_GROUPING)
        yield from ((match.start, match.end) for match in matches if not match.raw_string.isdecimal())
