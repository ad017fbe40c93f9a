"""Finds the documents that a question points to, by their path or by a quote of its answer."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from urllib.parse import unquote

from headrace.plugin import Drop, Notes
from headrace.plugins.retrieval.records import Group, Question, text_key
from headrace.plugins.sources.discovery import DOCUMENT_FORMATS
from headrace.settings.base import suggest

UNMATCHED = "question that matches no document"

_MAX_QUOTED_DOCUMENTS = 5
_MAX_SUGGESTED = 2000  # with more documents, finding the nearest path is slow
_NEIGHBOURS = 16
"""The passages this near to a question's own are never its negatives. In a short document that is all."""
_MIN_WORDS_OF_A_QUOTE = 4  # in place of a path


class DocumentIndex:
    """The passages of each document, by its path in one of the `folders`."""

    def __init__(self, passages: Iterable[tuple[str, str]], folders: Iterable[str] = ()) -> None:
        self._folders = {_fold_path(folder).rpartition("/")[2] for folder in folders}
        self._passages: dict[str, list[str]] = defaultdict(list)
        for path, text in passages:
            self._passages[path].append(text)
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._endings: dict[str, list[str]] = defaultdict(list)
        self._titles: dict[str, list[str]] = defaultdict(list)
        self._words: dict[str, list[set[str]]] = {}
        for path, (first, *_) in self._passages.items():
            if headings := first.rpartition("\n")[0]:
                self._titles[_fold_text(headings.partition(" > ")[0])].append(path)
            for key in dict.fromkeys([_fold_path(path), _without_suffix(_fold_path(path))]):
                self._whole[key].append(path)
                for ending in _list_endings(key)[1:]:
                    self._endings[ending].append(path)

    def match(self, question: Question, notes: Notes, unread: "DocumentIndex | None" = None) -> Group:
        """Return the question with its documents judged relevant, and the likeliest passage of each.

        Raise `Drop` if it matches none. With paths, a quote only chooses the passage. `unread` has
        the files that gave no passage, each with the cause as its text.
        """
        paths, causes = [], []
        quotes = question.quotes
        for reference in question.paths or question.quotes:
            try:
                if question.paths and not self._is_quote(reference):
                    paths.append(self.find_path(reference))
                    is_loose = _fold_path(reference) != _fold_path(paths[-1])
                    notes["paths that name a document by a part of its path, or its title"] += is_loose
                else:
                    paths += self.find_quote(reference)
                    quotes = [*quotes, reference]
            except LookupError as error:
                causes.append((unread and unread.explain(reference)) or str(error))
        if not paths:
            raise Drop(UNMATCHED, " ".join(causes) or "It has neither a `document` nor an `answer`.")
        notes["paths or quotes that match no document, in questions that have another"] += len(causes)
        paths = list(dict.fromkeys(paths))
        wanted = set(_fold_text(" ".join(quotes) or question.query).split())
        chosen = {path: _choose_passage(self._list_words(path), wanted) for path in paths}
        near = (
            self._passages[path][max(n - _NEIGHBOURS, 0) : n + _NEIGHBOURS + 1] for path, n in chosen.items()
        )
        return Group(
            question.query,
            [self._passages[path][n] for path, n in chosen.items()],
            known_positives=[text_key(text) for texts in near for text in texts],
            id=f"q{text_key(question.query):016x}",
            judgments=dict.fromkeys(paths, 1),
        )

    def find_path(self, reference: str, *, suggests: bool = True) -> str:
        """Return the document that a path names, or raise `LookupError` with a sentence that says why not.

        Letter case, the kind of slash, a URL's fragment and the suffix may differ, and so may the folders at
        its start, as long as only one document fits.
        """
        if reference in self._passages:
            return reference
        for spelling in dict.fromkeys([reference, unquote(re.sub(r"[#?][^/\\]*$", "", reference))]):
            for key in dict.fromkeys([_fold_path(spelling), _without_suffix(_fold_path(spelling))]):
                longer = (
                    self._whole.get(end)
                    for end in _list_endings(key)[1:]
                    if self._is_outside(spelling, key, end)
                )
                paths = self._whole.get(key) or self._endings.get(key) or next(filter(None, longer), [])
                paths = paths or self._titles.get(_fold_text(reference), [])
                if len(paths) > 1:
                    raise LookupError(
                        f"{reference!r} fits {len(paths)} documents, such as {paths[0]} and {paths[1]}."
                    )
                if paths:
                    return paths[0]
        hint = (
            suggest(reference[:200], self._passages)
            if suggests and len(self._passages) <= _MAX_SUGGESTED
            else ""
        )
        raise LookupError(f"No document is at {reference!r:.200}.{f' {hint}' * hint.endswith('?')}")

    def explain(self, reference: str) -> str | None:
        """In an index of unread files, return why the one at a path was not read."""
        with suppress(LookupError):
            path = self.find_path(reference, suggests=False)
            return f"{path} was not read: {self._passages[path][0]}."
        return None

    def find_quote(self, quote: str) -> list[str]:
        """Return the documents that have a quote's words in a row, whatever the case and punctuation."""
        words = _fold_text(quote)
        paths = [path for path, text in self._texts.items() if words.strip() and words in text]
        if not 0 < len(paths) <= _MAX_QUOTED_DOCUMENTS:
            subject = f"{len(paths)} documents have" if paths else "No document has"
            raise LookupError(f"{subject} the words {quote!r:.200}.")
        return paths

    def _list_words(self, path: str) -> list[set[str]]:
        if path not in self._words:
            self._words[path] = [set(_fold_text(text).split()) for text in self._passages[path]]
        return self._words[path]

    def _is_outside(self, spelling: str, key: str, ending: str) -> bool:
        """Return whether what a path has before `ending` is the way to the folder, and no other folder."""
        before = key.removesuffix(f"/{ending}").split("/")
        is_url = "://" in spelling
        return before[-1] in self._folders or (is_url and (len(before) == 2 or "/" in ending))

    def _is_quote(self, reference: str) -> bool:
        """Return whether a `document` is a sentence, and no path."""
        key = _fold_path(reference)
        is_path = key != _without_suffix(key) or key in self._whole or key in self._endings
        is_path = is_path or _fold_text(reference) in self._titles
        return not is_path and len(reference.split()) >= _MIN_WORDS_OF_A_QUOTE

    @cached_property
    def _texts(self) -> dict[str, str]:
        """The words of each document, without the headings that its passages repeat."""
        return {
            path: _fold_text(" ".join(text.rpartition("\n")[2] for text in texts))
            for path, texts in self._passages.items()
        }


def _choose_passage(passages: Sequence[set[str]], wanted: set[str]) -> int:
    """Return which passage has the most of the wanted words, weighted by their rarity in the document."""
    shared = [wanted & words for words in passages]
    counts = Counter(word for words in shared for word in words)
    scores = [math.fsum(1 / counts[word] for word in words) for words in shared]
    return scores.index(max(scores))


def _fold_text(text: str) -> str:
    words = re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(words)} "


def _fold_path(path: str) -> str:
    parts = unicodedata.normalize("NFC", path).strip().casefold().replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def _without_suffix(path: str) -> str:
    stem, dot, suffix = path.rpartition(".")
    return stem if dot + suffix in DOCUMENT_FORMATS else path


def _list_endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
