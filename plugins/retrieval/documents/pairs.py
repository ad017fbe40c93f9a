"""Makes training pairs from a document's passages, without labels."""

import re
from collections.abc import Iterator

from msgspec import structs

from headrace.plugin import Notes
from headrace.plugins.retrieval.documents.cutting import SENTENCE_END
from headrace.plugins.retrieval.records import FROM_CROP, FROM_HEADING, FROM_MODEL, Group, Passage, text_key
from headrace.plugins.retrieval.settings import Pairs

_NEIGHBOURS = 4
"""The passages this near to a pair's own may well answer its query too, so they are never its negatives."""
_MIN_QUERY_WORDS, _MAX_QUERY_WORDS = 6, 40
_MIN_REST_WORDS = 12
_MIN_HEADING_WORDS = 3
_MIN_LETTER_SHARE = 0.85  # code and tables have less
_KEPT_ONE_IN = 10
_TITLED_PERCENT = 30
_UNSPACED_LETTER = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def make_pairs(passages: list[Passage], settings: Pairs, notes: Notes) -> list[Group]:
    """Return a document's pairs. They depend on its text alone, so an unchanged document keeps them."""
    keys, groups = [text_key(passage.text) for passage in passages], []
    for number, passage in enumerate(passages):
        pairs = [(FROM_MODEL, question, passage.text) for question in passage.questions]
        pairs += [(FROM_CROP, *pair) for pair in _crop(passage, settings.crops)]
        starts_section = number == 0 or passages[number - 1].headings != passage.headings
        if settings.headings and starts_section and _has_telling_heading(passage, is_first=number == 0):
            without = structs.replace(passage, headings=passage.headings[:-1])
            pairs.append((FROM_HEADING, passage.headings[-1], without.text))
        near = keys[max(number - _NEIGHBOURS, 0) : number + _NEIGHBOURS + 1]
        for origin, query, positive in pairs:
            groups.append(Group(query, [positive], known_positives=near, id=origin))
            notes[f"pairs with a {origin} query"] += 1
    return groups


def _has_telling_heading(passage: Passage, *, is_first: bool) -> bool:
    """Return whether a passage is under the title, or under a heading that says more than `See also`."""
    if not passage.headings or _count_words(passage.body) < _MIN_REST_WORDS:
        return False
    return is_first or _count_words(passage.headings[-1]) >= _MIN_HEADING_WORDS


def _crop(passage: Passage, count: int) -> Iterator[tuple[str, str]]:
    """Yield sentences, each with its passage, as in the inverse cloze task (Lee et al., 2019).

    The sentence is cut out of the passage, so that the model must match meaning. As there, one in ten stays
    in, so that it does not unlearn matching words.
    """
    sentences = _split_sentences(passage.body)
    words = _count_words(passage.body)
    usable = [
        s for s in dict.fromkeys(sentences) if _is_prose(s) and words - _count_words(s) >= _MIN_REST_WORDS
    ]
    for sentence in sorted(usable, key=text_key)[:count]:
        rest = " ".join(other for other in sentences if other != sentence)
        is_kept = text_key(sentence) % _KEPT_ONE_IN == 0 or not rest
        yield (
            _name_subject(sentence, passage),
            (passage if is_kept else structs.replace(passage, body=rest)).text,
        )


def _name_subject(sentence: str, passage: Passage) -> str:
    """Put the title before or after some sentences, since a real question often names what it is about."""
    draw, side = divmod(text_key(sentence) // _KEPT_ONE_IN % 200, 2)
    if not passage.headings or draw >= _TITLED_PERCENT:
        return sentence
    return f"{passage.headings[0]} {sentence}" if side else f"{sentence} {passage.headings[0]}"


def _split_sentences(text: str) -> list[str]:
    sentences, start = [], 0
    for word in re.finditer(r"[^\s。\uff01\uff1f]+[。\uff01\uff1f]?", text):
        if SENTENCE_END.search(word[0]):
            sentences.append(text[start : word.end()].strip())
            start = word.end()
    return [*sentences, *filter(None, [text[start:].strip()])]


def _is_prose(sentence: str) -> bool:
    letters = sum(character.isalpha() or character == " " for character in sentence)
    is_sized = _MIN_QUERY_WORDS <= _count_words(sentence) <= _MAX_QUERY_WORDS
    return is_sized and letters >= _MIN_LETTER_SHARE * len(sentence)


def _count_words(text: str) -> int:
    return len(text.split()) + len(_UNSPACED_LETTER.findall(text)) // 2
