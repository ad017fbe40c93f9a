"""The `collection` source: finds the files of a BEIR or TREC collection, and reads other data as `files`.

A collection has three *roles* of file: a corpus, queries, and relevance judgments (qrels) for each split.
Each of its pieces has the role in its format, as in `corpus jsonl` or `qrels:train lines`. The `qrels` stage
joins them into pieces of `JOINED_FORMAT`, and `Collection.read` turns those into records.
"""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import PurePosixPath

import msgspec

from headrace.errors import JobError
from headrace.plugin import Drop, Invalid, Notes, Origin, Piece, SourceContext
from headrace.plugin.pieces import Edit
from headrace.plugins.retrieval.records import Group
from headrace.plugins.retrieval.tables import edit_table, has_header
from headrace.plugins.sources import formats, splits
from headrace.plugins.sources.discovery import find_files, is_data_file
from headrace.plugins.sources.files import Files
from headrace.plugins.sources.rewrites import check_not_rewritten
from headrace.plugins.sources.settings import FileSettings
from headrace.plugins.sources.streams import File, read_blocks
from headrace.strings.urls import redact

COLLECTION_MARK = "judged"
"""The mark on a listing whose source is a collection, and so needs the `qrels` stage."""

JOINED_FORMAT = "joined"
"""The format of the pieces that the `qrels` stage writes: a msgpack list of (line, `Group | DroppedRow`)."""

UNCLEAR_SPLIT = "?"
"""What stands before a qrels file's name, in place of its split, if the name does not tell that."""

_ROLE_PATTERNS = {
    "corpus": re.compile(r"(corpus|collection|documents|docs)(?![a-z])"),
    "queries": re.compile(r"(?<![a-z])(queries|topics)(?![a-z])"),
}
_QRELS_PATTERN = re.compile(r"(?<![a-z])qrels?(?![a-z])")
_BARE_QRELS = re.compile(
    r"qrels?(\.(txt|tsv|csv|trec|jsonl?|ndjson|parquet|arrow|xlsx))?(\.(gz|bz2|xz|zstd?))?"
)
_SPLIT_NAMES = {"validation": "dev"}
_STRUCTURED_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet", ".arrow", ".csv", ".xlsx")


class DroppedRow(msgspec.Struct, tag="Fault", array_like=True):
    """A row of a collection that the join left out, stored so that the source's account can count it."""

    reason: str
    detail: str
    is_invalid: bool
    """Whether it is reported as `Invalid`, and not as a plain `Drop`."""


class CollectionSettings(FileSettings):
    """The keys of the `collection` source."""

    corpus: str | None = None
    """A glob for the files that hold a collection's documents. Default: found by name."""
    queries: str | None = None
    """A glob for the files that hold a collection's queries. Default: found by name."""
    qrels: str | dict[str, str] | None = None
    """A glob for the files that hold a collection's relevance judgments, or one glob for each split, as in
    `{train: ..., test: ...}`. Default: found by name."""


class Collection(Files):
    """Reads retrieval data: a BEIR or TREC collection, or files of groups, pairs or text.

    The source is a collection if it has a qrels file, or if the job sets `qrels`. It must then have a corpus
    and queries too, and its other files are skipped. Anything else is read as the `files` source reads it.
    """

    Settings = CollectionSettings
    general = False
    whole = True

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        # Qrels have all sorts of suffixes, so the search includes every file.
        unfiltered = self.settings.model_copy(update={"include": self.settings.include or "*", "split": None})
        files = find_files(SourceContext(context.path, context.folder, context.store, Notes()), unfiltered)
        root = PurePosixPath(posixpath.normpath(redact(context.path)))  # as the files' names begin
        root_depth = len(root.parts) if "*" not in context.path else 0
        names = ["/".join(PurePosixPath(file.name).parts[root_depth:]) for file in files]
        shared = _find_wrapper([name for name in names if self._find_role(name, "")], is_glob=not root_depth)
        file_roles = [(file, self._find_role(name, shared)) for file, name in zip(files, names, strict=True)]
        roles = {role.partition(":")[0] for _, role in file_roles if role}
        if not (self.settings.qrels or "qrels" in roles):
            yield from super().cut(context)
            return
        if missing := sorted({"corpus", "queries", "qrels"} - roles):
            raise JobError(
                f"{redact(context.path)}: no {missing[0]} file is found. "
                f"Name it with the source's `{missing[0]}`."
            )
        if self.settings.split:
            raise JobError(
                f"{redact(context.path)}: a collection's `train` qrels are trained on, and `eval_split` "
                "names those to score. Remove `split`."
            )
        context.marks.add(COLLECTION_MARK)
        for file, role in file_roles:
            if role:
                context.marks.add(role)
                yield from self._cut_with_role(role, file, context.notes)
            else:
                context.notes["files that are no part of the collection, skipped"] += 1

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        if piece.format != JOINED_FORMAT:
            yield from formats.read(piece)
            return
        for line, row in msgspec.msgpack.decode(piece.data, type=list[tuple[int, Group | DroppedRow]]):
            if isinstance(row, DroppedRow):
                yield line, (Invalid if row.is_invalid else Drop)(row.reason, row.detail)
            else:
                yield line, row

    @classmethod
    def edit(cls, piece: Piece, edit: Edit) -> Piece:
        has_role = " " in piece.format
        return edit_table(piece, edit) if has_role else super().edit(piece, edit)

    def _find_role(self, name: str, shared_folder: str) -> str | None:
        """Return a file's role: `corpus`, `queries`, `qrels:SPLIT`, or None if it has none.

        `name` is relative to the source's path. A role for which the job gives a glob goes only to the files
        that match it. Any other role is recognised by the usual file names. `shared_folder`, which holds all
        files, says nothing about a split.
        """
        qrels = self.settings.qrels
        globs: dict[str, str | None] = {}
        if isinstance(qrels, dict):
            globs = {f"qrels:{split}": glob for split, glob in qrels.items()}
        globs |= {"corpus": self.settings.corpus, "queries": self.settings.queries}
        for role, glob in globs.items():
            if glob and _matches(name, glob):
                return role

        path = PurePosixPath(name.lower())
        if isinstance(qrels, str):
            is_qrels = _matches(name, qrels)
        else:
            is_qrels = not qrels and any(map(_QRELS_PATTERN.search, (path.name, path.parent.name)))
        if is_qrels:
            return f"qrels:{_infer_split(name.removeprefix(shared_folder).lstrip('/'))}"
        if is_data_file(name, FileSettings()):
            for role, pattern in _ROLE_PATTERNS.items():
                if not globs[role] and pattern.search(path.name):
                    return role
        return None

    def _cut_with_role(self, role: str, file: File, notes: Notes) -> Iterator[tuple[Origin, Piece]]:
        """Cut one file of a collection into pieces, whose format starts with `role`.

        Qrels and tab-separated texts without a header may have lone quotes, so they are read as lines. A
        file's first such piece has the format `first-lines`, since it may begin with an unrecognised header.
        """
        is_plain = file.suffix not in _STRUCTURED_SUFFIXES
        if is_plain:
            _, head = next(read_blocks(file, self.settings, Notes()), (0, b""))
            if not has_header(head):
                with check_not_rewritten(file.name, file.path):
                    for line, data in read_blocks(file, self.settings, notes):
                        piece_format = "first-lines" if line == 1 else "lines"
                        yield Origin(file.name, line), Piece(f"{role} {piece_format}", data)
                return
        settings = self.settings.model_copy(update={"format": "tsv" if is_plain else None})
        for origin, piece in formats.cut(file, settings, notes):
            yield origin, Piece(f"{role} {piece.format}", piece.data)


def _find_wrapper(names: list[str], *, is_glob: bool) -> str:
    """Return the folder that holds all of these files, such as an archive's top one, unless it is a split."""
    folder = splits.find_shared_folder(names)
    is_split = not is_glob and PurePosixPath(folder).name.lower() in ("dev", "validation", "test", "eval")
    return "" if is_split else folder


def _infer_split(name: str) -> str:
    """Return the split that a qrels file or one of its folders is named for.

    Without a usual split there, a bare `qrels.txt` is `train`, and BEIR's `qrels/NAME.tsv` is NAME. Any other
    name is unclear, since judgments that are named for a year or a track are mostly those of a test.
    """
    named = {_SPLIT_NAMES.get(split, split) for split in splits.find_splits([name])}
    if len(named) == 1:
        return named.pop()
    path = PurePosixPath(name.lower())
    if _BARE_QRELS.fullmatch(path.name) and not named:
        return "train" if all(map(_QRELS_PATTERN.fullmatch, path.parent.parts)) else UNCLEAR_SPLIT + name
    return UNCLEAR_SPLIT + name if named or _QRELS_PATTERN.search(path.name) else path.name.partition(".")[0]


def _matches(name: str, glob: str) -> bool:
    """Return whether the glob matches the path `name`, from its start or from any folder in it."""
    return fnmatch(name, glob) or fnmatch(name, f"*/{glob}")
