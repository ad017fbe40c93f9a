"""Finds each type of personal data in a text, by its form and its checksum.

A detector first asks a `Sketch` whether the text can hold its type at all, which cheaply rules out most.
"""

import ipaddress
import re
from collections.abc import Iterator
from string import ascii_letters, digits

Span = tuple[int, int]

_DIGITS_TO_ZERO = bytes.maketrans(digits.encode(), b"0" * len(digits))
_BETWEEN_DIGITS = b" .-()/\n\r\t" + bytes(range(128, 256))
_TOKEN_CHARS = (ascii_letters + digits + "_-+/").encode()
_TOKEN_CHARS_TO_A = bytes.maketrans(_TOKEN_CHARS, b"a" * len(_TOKEN_CHARS))
_IP_HINT = re.compile(rb"\.\d{1,3}\.\d{1,3}\.\d"), re.compile(rb"::|:[0-9a-fA-F]{1,4}:[0-9a-fA-F]{1,4}:")

_NON_DIGITS = re.compile("[^0-9]+")
_CONTEXT_CHARS = 40
_LETTERS = "A-Za-z\u00c0-\u024f\u0370-\u04ff"  # not `\w`, as in Chinese no space would end the address
_EMAIL = re.compile(
    rf"(?<![{_LETTERS}0-9_])[{_LETTERS}0-9_][{_LETTERS}0-9_.%+'-]{{0,63}}(?:@|%40)"
    rf"(?:[{_LETTERS}0-9][{_LETTERS}0-9-]{{0,62}}\.){{1,8}}(?!(?:png|jpe?g|gif|svg|webp)\b)[{_LETTERS}]{{2,24}}"
)
_NUMBER_START, _NUMBER_END = r"(?<![A-Za-z0-9_])(?<![0-9][.-])", r"(?![A-Za-z0-9_]|[.-][0-9])"
_CARD_GAP = r"(?:\.|[\s\u2011-\u2013-]{1,3})"
_CARD = re.compile(
    rf"{_NUMBER_START}(?:[0-9]{{12,19}}|[0-9]{{4}}{_CARD_GAP}[0-9]{{4,6}}{_CARD_GAP}[0-9]{{4,5}}"
    rf"(?:{_CARD_GAP}[0-9]{{1,4}}){{0,2}}){_NUMBER_END}"
)
_CARD_WORDS = re.compile(r"card|credit|debit|visa|amex|maestro|\bcc\b|\bpan\b", re.IGNORECASE)
_ISSUED_CARD = re.compile(r"(?:2[2-7]|[3-6][0-9])[0-9]{11,17}|(?:1800|2131)[0-9]{11}")
_IBAN = re.compile(r"(?<![A-Za-z0-9])(?=([A-Za-z]{2}[0-9]{2}(?:[ \u00a0-]?[A-Za-z0-9]){11,30})(?![^\W_]))")
_SSN = re.compile(rf"{_NUMBER_START}[0-9]{{3}}([ -]?)[0-9]{{2}}\1[0-9]{{4}}{_NUMBER_END}(?! ?[=*])")
_SSN_WORDS = re.compile(r"ssn|social.?security|\bss ?#", re.IGNORECASE)
_IPV4 = re.compile(r"(?<![A-Za-z0-9_])(?<![0-9]\.)[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?![A-Za-z0-9_]|\.[0-9])")
_IPV6 = re.compile(
    r"(?<![A-Za-z0-9_])[0-9a-fA-F]{0,4}(?::[0-9a-fA-F]{0,4}){2,7}(?:(?:\.[0-9]{1,3}){3})?(?![A-Za-z0-9_])"
)
_VERSION_WORDS = re.compile(
    r"\b(?:version|ver|release|build|section|firmware)\W{0,4}$|==$|[a-z]{2}/$", re.IGNORECASE
)


class Sketch:
    """Quick tests on UTF-8 text, or on a whole record as JSON. None is false where its types occur."""

    __slots__ = ("has_address", "has_at_sign", "has_long_number", "has_long_word")

    def __init__(self, data: bytes) -> None:
        digits = data.replace(b"\\n", b"").translate(_DIGITS_TO_ZERO, _BETWEEN_DIGITS)
        self.has_long_number = digits.find(b"0000000") >= 0
        self.has_long_word = data.translate(_TOKEN_CHARS_TO_A).find(b"a" * 16) >= 0
        self.has_at_sign = data.find(b"@") >= 0 or data.find(b"%40") >= 0 or data.find(b"u0040") >= 0
        self.has_address = bool(_IP_HINT[0].search(data) or _IP_HINT[1].search(data))

    def __bool__(self) -> bool:
        return self.has_long_number or self.has_long_word or self.has_at_sign or self.has_address


def has_word_near(words: re.Pattern[str], text: str, match: re.Match[str], chars_after: int = 0) -> bool:
    """Return whether one of `words` stands shortly before a match, or within some characters after it."""
    before = words.search(text, max(match.start() - _CONTEXT_CHARS, 0), match.start())
    return bool(before or words.search(text, match.end(), match.end() + chars_after))


def to_digits(text: str) -> str:
    return _NON_DIGITS.sub("", text)


def to_compact(text: str) -> str:
    return re.sub(r"\W", "", text).upper()


def find_emails(text: str) -> Iterator[Span]:
    return (match.span() for match in _EMAIL.finditer(text) if not match[0].startswith("git@"))


def find_cards(text: str) -> Iterator[Span]:
    """Yield the numbers that pass the Luhn check, and have an issuer's prefix or follow a word for a card."""
    from stdnum import luhn

    for match in _CARD.finditer(text):
        for candidate in _shorten(match[0], min_length=12):  # an expiry date may follow
            number = to_digits(candidate)
            is_card = _ISSUED_CARD.fullmatch(number) or has_word_near(_CARD_WORDS, text, match)
            if is_card and 12 <= len(number) <= 19 and luhn.is_valid(number):
                yield match.start(), match.start() + len(candidate)
                break


def find_ibans(text: str) -> Iterator[Span]:
    from stdnum import iban

    for match in _IBAN.finditer(text):
        candidates = _shorten(match[1], min_length=15)  # the pattern runs on into the next words
        if found := next(
            (each for each in candidates if iban.is_valid(to_compact(each), check_country=False)), None
        ):
            yield match.start(), match.start() + len(found)


def find_ssns(text: str) -> Iterator[Span]:
    """Yield the numbers that could have been issued and are written as one, and any that is called one."""
    from stdnum.us import ssn

    for match in _SSN.finditer(text):
        if (match[1] and ssn.is_valid(to_digits(match[0]))) or has_word_near(_SSN_WORDS, text, match):
            yield match.span()


def find_ip_addresses(text: str) -> Iterator[Span]:
    """Yield the addresses of IPv6 and IPv4, except those that mean any machine, such as 127.0.0.1."""
    for match in _IPV6.finditer(text):
        found = match[0] if match[0].endswith("::") else match[0].removesuffix(":")
        # Slices and scopes in code, such as `x[1::2]` and `Add::Face`, would be valid too.
        is_likely = re.search("[0-9a-fA-F]{3}", found) and re.search("[0-9]", found)
        if is_likely and (len(re.findall("[^:]+", found)) > 2 or found.lower().startswith(("fe80", "200"))):
            yield from [(match.start(), match.start() + len(found))] * _is_personal_address(found)
    for match in _IPV4.finditer(text):
        if _is_personal_address(match[0]) and not has_word_near(_VERSION_WORDS, text, match):
            yield match.span()


def _is_personal_address(text: str) -> bool:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return not (address.is_loopback or address.is_unspecified or text.startswith("255."))


def _shorten(text: str, min_length: int) -> Iterator[str]:
    """Yield a text, and then each of its prefixes that ends before a separator, longest first."""
    ends = [len(text), *reversed([match.start() for match in re.finditer(r"\W+", text)])]
    return (text[:end] for end in ends if end >= min_length)
