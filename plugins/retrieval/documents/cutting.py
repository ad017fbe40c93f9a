"""Cuts a document into passages: at its headings, and within a long section between sentences.

Only the headings and the sequence of words decide a cut. Formats disagree on where a paragraph ends, so this
is what gives the same passages for a page as Markdown, HTML, PDF and Word.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest

from headrace.plugin import Notes
from headrace.plugins.documents.blocks import Block
from headrace.plugins.retrieval.records import Passage

CountTokens = Callable[[Sequence[str]], list[int]]

SENTENCE_END = re.compile(r"(?<!^\d)(?<!^\d\d)(?<!\b\w\.\w)[.!?。\uff01\uff1f][\"'\u201d\u2019)]*$")
"""Matches a word that ends a sentence, which a step's number and `e.g.` do not."""

_UNSPACED = "\u0e00-\u0e7f\u3000-\u30ff\u3400-\u9fff\uff00-\uffef"  # scripts without spaces between words
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
_HEADINGS_SHARE = 3  # the headings take at most one part in this many of a passage


def cut_passages(blocks: Sequence[Block], count: CountTokens, limit: int, notes: Notes) -> list[Passage]:
    """Return passages that hold all of the text once, each with at most `limit` tokens in its `text`."""
    passages = []
    for headings, section in _split_sections(blocks, count, limit // _HEADINGS_SHARE):
        room = limit - _count_headings(headings, count)
        while room < limit - limit // _HEADINGS_SHARE:
            del headings[1 if len(headings) > 2 else 0]  # the title and the nearest heading stay longest
            room = limit - _count_headings(headings, count)
            notes["outer headings left out of a passage, for lack of room"] += 1
        passages += [Passage(headings, *each) for each in _cut_section(section, count, room)]
    return passages


def _count_headings(headings: list[str], count: CountTokens) -> int:
    return count([Passage(headings, "", 0).text])[0] + 1 if headings else 0


def _split_sections(
    blocks: Sequence[Block], count: CountTokens, max_heading_tokens: int
) -> Iterator[tuple[list[str], list[Block]]]:
    """Yield each section's headings and text. A heading that is too long, or heads nothing, is text."""
    blocks = [block._replace(text=" ".join(block.text.split())) for block in blocks]
    blocks = [
        block._replace(level=0)
        if block.level and _count_headings([block.text], count) > max_heading_tokens
        else block
        for block in blocks
    ]
    path: list[Block] = []
    section: list[Block] = []
    for block, following in zip_longest(blocks, blocks[1:]):
        if block.level:
            path = [heading for heading in path if heading.level < block.level]
        is_childless = following is None or 0 < following.level <= block.level
        (path if block.level and not is_childless else section).append(block)
        if section and (following is None or following.level):
            yield [heading.text for heading in path], section
            section = []


def _cut_section(section: list[Block], count: CountTokens, room: int) -> Iterator[tuple[str, int]]:
    """Yield the body and position of each passage. They are of about equal length, so none is a scrap."""
    text = " ".join(block.text for block in section)
    block_starts = [0, *accumulate(len(block.text) + 1 for block in section)]
    spans, sizes = _measure_words(text, count, room)
    totals = [0, *accumulate(sizes)]
    ends_sentence = [False, *(bool(SENTENCE_END.search(text[start:end])) for start, end in spans)]
    first = 0
    while first < len(spans):
        left = totals[-1] - totals[first]
        target = totals[first] + left / -(-left // room) if left else 0
        end = max(bisect_right(totals, totals[first] + room) - 1, first + 1)
        if end < len(spans):
            ends = range(first + 1, end + 1)
            fair = [n for n in ends if ends_sentence[n] and 2 * totals[n] >= totals[first] + target]
            end = min(fair or ends, key=lambda n: abs(totals[n] - target))
        start = spans[first][0]
        yield text[start : spans[end - 1][1]], section[bisect_right(block_starts, start) - 1].position
        first = end


def _measure_words(text: str, count: CountTokens, room: int) -> tuple[list[tuple[int, int]], list[int]]:
    """Return the span of each word and its tokens. A word that would not fit is halved until it does."""
    spans = [match.span() for match in _WORD.finditer(text)]
    while True:
        words = list({text[start:end] for start, end in spans})
        tokens = dict(zip(words, count([f" {word}" for word in words]), strict=True))
        sizes = [tokens[text[start:end]] for start, end in spans]
        halved = []
        for (start, end), size in zip(spans, sizes, strict=True):
            middle = (start + end) // 2
            halved += [(start, middle), (middle, end)] if size > room and start < middle else [(start, end)]
        if len(halved) == len(spans):
            return spans, sizes
        spans = halved
