"""The source for retrieval data. It knows a judged collection by its files, and reads others as `files` does.

A collection's pieces carry their role in their format, as in `corpus jsonl` or `qrels:train lines`.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import PurePosixPath

import msgspec

from headrace.errors import JobError
from headrace.plugin import Drop, Invalid, Notes, Origin, Piece, SourceContext
from headrace.plugins.retrieval.records import Group
from headrace.plugins.retrieval.tables import has_header
from headrace.plugins.sources import formats, splits
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.finding import find_files, is_data
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, blocks
from headrace.strings.urls import redact

JUDGED = "judged"
JOINED = "joined"

_ROLES = {
    "corpus": re.compile(r"(corpus|collection|documents|docs)(?![a-z])"),
    "queries": re.compile(r"(?<![a-z])(queries|topics)(?![a-z])"),
}
_QRELS = re.compile(r"(?<![a-z])qrels?(?![a-z])")


class Fault(msgspec.Struct, tag=True, array_like=True):
    """A row of a collection that the join left out."""

    reason: str
    detail: str
    invalid: bool


class CollectionSettings(FileSettings):
    corpus: str | None = None
    """A glob for a collection's documents. Default: by name."""
    queries: str | None = None
    """A glob for its queries. Default: by name."""
    qrels: str | dict[str, str] | None = None
    """A glob for its judgments, or one for each split: `{train: ..., test: ...}`. Default: by name."""


class Collection(Files):
    """Retrieval data: a BEIR or TREC collection, or files of groups, pairs or text."""

    Settings = CollectionSettings
    general = False
    whole = True

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        # Qrels have all sorts of suffixes, so at first every file counts.
        every = self.settings.model_copy(update={"include": self.settings.include or "*", "split": None})
        found = find_files(SourceContext(context.path, context.folder, context.store, Notes()), every)
        top = len(PurePosixPath(redact(context.path)).parts) if "*" not in context.path else 0
        roles = [(self._role("/".join(PurePosixPath(file.name).parts[top:])), file) for file in found]
        present = {role.partition(":")[0] for role, _ in roles if role}
        if not (self.settings.qrels or "qrels" in present):
            yield from super().cut(context)
            return
        for absent in sorted({"corpus", "queries", "qrels"} - present):
            raise JobError(
                f"{redact(context.path)}: no {absent} file is found. Name it with the source's `{absent}`."
            )
        if self.settings.split:
            raise JobError(
                f"{redact(context.path)}: a collection's `train` qrels are trained on, and `eval_split` "
                "names those to score. Remove `split`."
            )
        context.marks.add(JUDGED)
        for role, file in roles:
            if role:
                context.marks.add(role)
                yield from self._cut(role, file, context.notes)
            else:
                context.notes["files that are no part of the collection, skipped"] += 1

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        if piece.format != JOINED:
            yield from formats.read(piece)
            return
        for line, found in msgspec.msgpack.decode(piece.data, type=list[tuple[int, Group | Fault]]):
            if isinstance(found, Fault):
                yield line, (Invalid if found.invalid else Drop)(found.reason, found.detail)
            else:
                yield line, found

    def _role(self, name: str) -> str | None:
        """`name` is relative to the source's path."""
        qrels = self.settings.qrels
        named = {f"qrels:{split}": glob for split, glob in qrels.items()} if isinstance(qrels, dict) else {}
        named |= {role: getattr(self.settings, role) for role in _ROLES}
        for role, pattern in named.items():
            if pattern and _matches(name, pattern):
                return role
        path = PurePosixPath(name.lower())
        by_name = _QRELS.search(path.name) or _QRELS.search(path.parent.name)
        if _matches(name, qrels) if isinstance(qrels, str) else not qrels and by_name:
            split = next(iter(splits.present([path.name])), "train" if _QRELS.search(path.name) else "")
            return f"qrels:{'dev' if split == 'validation' else split or path.name.partition('.')[0]}"
        readable = is_data(name, FileSettings())
        return next(
            (r for r, words in _ROLES.items() if not named[r] and readable and words.search(path.name)), None
        )

    def _cut(self, role: str, file: File, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
        """Qrels and tab-separated text without a header are never quoted, so they are read as plain lines."""
        plain = file.suffix not in (".jsonl", ".json", ".ndjson", ".parquet", ".arrow", ".csv", ".xlsx")
        if plain and not has_header(next(blocks(file, self.settings, Notes()), (0, b""))[1]):
            for line, data in blocks(file, self.settings, notes):
                yield (
                    Origin(file.name, line),
                    Piece(f"{role} {'first-lines' if line == 1 else 'lines'}", data),
                )
        else:
            table = self.settings.model_copy(update={"format": "tsv" if plain else None})
            for origin, piece in formats.cut(file, table, notes):
                yield origin, Piece(f"{role} {piece.format}", piece.data)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) or fnmatch(name, f"*/{pattern}")
