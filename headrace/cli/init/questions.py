"""The part of `headrace init` that finds which keys of a table point into some documents."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from headrace.plugin import Notes, Peek, SourceContext
from headrace.plugins.documents.blocks import parse_outline
from headrace.plugins.documents.source import Documents
from headrace.plugins.guessing import collect_keys, guess_fields
from headrace.plugins.retrieval.documents.matching import DocumentIndex
from headrace.plugins.sources.streams import File

_QUERY_KEYS = ("query", "question", "questions", "queries", "search", "q")
_MAX_QUESTIONS_TRIED = 40
_MIN_QUOTE_WORDS = 3


class QuestionFinder:
    """Tells which keys of a file's records point into some folders of documents."""

    def __init__(self, folders: Sequence[SourceContext], files: Sequence[File]) -> None:
        self._files = files
        self._folders = folders

    def guess_fields(self, peek: Peek) -> dict[str, str] | None:
        """Return `fields` if most records name a document's path under one key, or else quote one."""
        columns, query = _read_columns(peek), self.find_query(peek)
        if query is None:
            return None
        del columns[query]
        for field, matches in (("document", self._is_path), ("answer", self._is_quote)):
            counts = {key: list(map(matches, values)) for key, values in columns.items()}
            best = max(counts, key=lambda key: sum(counts[key]), default=None)
            if best is not None and _holds_for_most(counts[best]):
                return {"query": query, field: best}
        return None

    def find_query(self, peek: Peek) -> str | None:
        """Return the key that has a usual name for questions, or whose values are questions."""
        columns = _read_columns(peek).items()
        asking = (
            key for key, values in columns if _holds_for_most([value.endswith("?") for value in values])
        )
        return guess_fields(peek, query=_QUERY_KEYS).get("query") or next(asking, None)

    def _is_path(self, value: str) -> bool:
        with suppress(LookupError):
            return bool(self._paths.find_path(value, suggests=False))
        return False

    def _is_quote(self, value: str) -> bool:
        with suppress(LookupError):
            return len(value.split()) >= _MIN_QUOTE_WORDS and bool(self._texts.find_quote(value))
        return False

    @cached_property
    def _paths(self) -> DocumentIndex:
        paths = (
            file.path.relative_to(file.root).as_posix() if file.root else file.name for file in self._files
        )
        return DocumentIndex(((path, "") for path in paths), [context.path for context in self._folders])

    @cached_property
    def _texts(self) -> DocumentIndex:
        """This reads every document, so it is built only if no key holds paths."""
        reader = Documents(Documents.Settings())
        return DocumentIndex(
            (origin.file, " ".join(block.text.split()))
            for context in self._folders
            for origin, piece in reader.cut(context)
            for _, raw in reader.read(piece, Notes())
            if (outline := parse_outline(raw))
            for block in outline.blocks
        )


def _read_columns(peek: Peek) -> dict[str, list[str]]:
    records = [record for record in peek.records if isinstance(record, Mapping)][:_MAX_QUESTIONS_TRIED]
    return {key: [str(record.get(key) or "") for record in records] for key in collect_keys(peek)}


def _holds_for_most(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) >= len(flags) > 0
