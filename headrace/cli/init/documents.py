"""The part of `headrace init` that recognises folders of documents, and what is to be done with them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from headrace.cli.init.detect import DetectedSource, Detector
from headrace.cli.init.questions import QuestionFinder
from headrace.errors import JobError
from headrace.plugin import Guess, Notes, Peek, SourceContext
from headrace.plugins.documents.source import DOCUMENTS_MARK, Documents
from headrace.plugins.guessing import LANGUAGE_LR, SMALL_LANGUAGE_MODEL
from headrace.plugins.retrieval.kind import Retrieval
from headrace.plugins.sources.discovery import DOCUMENT_FORMATS
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.streams import File
from headrace.store import Store
from headrace.strings.urls import redact, scheme

_MIN_DOCUMENTS = 5

_SCORED_QUESTIONS = "its questions point into the documents, so they are scored and not trained on."
_NO_QUESTIONS = (
    "The documents are trained on for search; `--kind text` trains a language model on them. To learn "
    "whether search improves, also give `init` a table of questions, each with its document's path."
)
_AS_TEXT = Guess(
    1,
    SMALL_LANGUAGE_MODEL,
    {"use": "documents"},
    remark="its documents are trained on as plain text. `--kind retrieval` trains search on them.",
    lr=LANGUAGE_LR,
)


class DocumentDetector(Detector):
    """Sets the documents in some paths aside, and looks for questions about them among the other files."""

    def __init__(self, folder: Path, store: Store, kind: str | None) -> None:
        super().__init__(folder, store, kind)
        self._search_kind = kind or "retrieval"
        self._can_search = issubclass(self.kinds[self._search_kind], Retrieval)
        self._documents: dict[str, list[File]] = {}
        """By path, the files that are read as documents."""
        self._questions: QuestionFinder | None = None

    def detect_sources(self, paths: Sequence[str]) -> list[DetectedSource]:
        if self._can_search or "text" in self.kinds:
            self._set_aside(paths)
        others = super().detect_sources(paths)
        if strays := self._find_strays(others):
            self._set_aside([path for path in self._documents if path not in strays])
            self.skipped.clear()
            self.remarks[:] = [
                f"{redact(path)}: its few documents lie among other data, so they are not read as that. "
                "To train on them, add a source with `use: documents`."
                for path in strays
            ]
            others = super().detect_sources(paths)
        return self._add_documents(others) if self._documents else others

    def _set_aside(self, paths: Sequence[str]) -> None:
        contexts = [SourceContext(path, self._folder, self._store, Notes()) for path in paths]
        found = {each.path: _list_documents(each) for each in contexts if scheme(each.path) in Files.schemes}
        self._documents = {path: files for path, files in found.items() if files}
        folders = [context for context in contexts if context.path in self._documents]
        files = [file for files in self._documents.values() for file in files]
        self._questions = QuestionFinder(folders, files) if files and self._can_search else None

    def _find_strays(self, others: list[DetectedSource]) -> list[str]:
        """Return the paths that hold a dataset, and only a few documents such as its datasheet."""
        data = [PurePosixPath(each.name) for each in others if each.guess.remark != _SCORED_QUESTIONS]
        return [
            path
            for path, files in self._documents.items()
            if len(files) < _MIN_DOCUMENTS and any(name.is_relative_to(redact(path)) for name in data)
        ]

    def _add_documents(self, others: list[DetectedSource]) -> list[DetectedSource]:
        """Put the folders first: to be searched, or as text if the other files are for a language model."""
        kind, guess = "text", _AS_TEXT
        searching = [each for each in others if issubclass(self.kinds[each.kind], Retrieval)]
        if self._can_search and (searching or not others):
            kind = self._search_kind
            guess = self.kinds[kind].recognise(Peek("", marks=frozenset({DOCUMENTS_MARK}))) or guess
            self.skipped += [
                f"{each.name}: it is {each.kind} data, and points to no document."
                for each in others
                if each not in searching
            ]
            others = [_follow(each, guess) for each in searching]
            self.remarks += [_NO_QUESTIONS] * all(each.role != "eval" for each in others)
        return [
            *(DetectedSource({"path": path}, redact(path), kind, guess) for path in self._documents),
            *others,
        ]

    def _list_files(self, reader: Files, context: SourceContext) -> list[File]:
        if context.path not in self._documents:
            return super()._list_files(reader, context)
        names = {file.name for file in self._documents[context.path]}
        with suppress(JobError):  # it holds nothing else
            return [file for file in reader.files(context) if file.name not in names]
        return []

    def _can_read_whole(self, path: str, files: list[DetectedSource]) -> bool:
        return path not in self._documents and super()._can_read_whole(path, files)

    def _ask_kinds(self, peek: Peek) -> dict[str, Guess]:
        if self._questions and (fields := self._questions.guess_fields(peek)):
            return {self._search_kind: Guess(0, "", {"fields": fields}, remark=_SCORED_QUESTIONS)}
        guesses = super()._ask_kinds(peek)
        if not guesses and self._questions and (query := self._questions.find_query(peek)):
            raise JobError(
                f"{peek.name}: '{query}' holds questions, but no other key names a document by its path "
                "or quotes one, in even half of the records."
            )
        return guesses


def _follow(source: DetectedSource, documents: Guess) -> DetectedSource:
    """Return a source that keeps its own keys, and leaves the job's model and training to the documents."""
    guess = replace(documents, certainty=-1, source=source.guess.source, remark=source.guess.remark)
    return replace(source, guess=guess, role="eval" if guess.remark == _SCORED_QUESTIONS else source.role)


def _list_documents(context: SourceContext) -> list[File]:
    """Return the documents at a path if they are what it is about, and else none.

    Plain text never makes it so. Nor does some Markdown, which may be the notes on a dataset.
    """
    try:
        files = [
            file for file in Documents(Documents.Settings()).files(context) if file.suffix in DOCUMENT_FORMATS
        ]
    except JobError:
        return []
    formats = Counter(DOCUMENT_FORMATS[file.suffix] for file in files)
    is_about_them = formats.keys() - {"markdown", "text"} or formats["markdown"] >= _MIN_DOCUMENTS
    return files if is_about_them else []
