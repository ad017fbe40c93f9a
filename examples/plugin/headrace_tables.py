"""Trains a language model on the rows of a SQLite table: a source, an augmenter and a kind."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from random import Random
from typing import Any

from headrace import JobError, plugin
from headrace.plugin import Augmenter, Drop, Invalid, Notes, Origin, Piece, Source, SourceContext
from headrace.plugins.language.documents import Document
from headrace.plugins.text.kind import Text

ROWS_PER_PIECE = 1000


class Sqlite(Source):
    """A table of a SQLite database: sqlite://FILE."""

    class Settings(plugin.Settings):
        table: str
        """The table to read, in the order of its row ids."""

    schemes = ("sqlite",)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        file, table = context.folder / context.path.removeprefix("sqlite://"), self.settings.table
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as database:
                database.row_factory = sqlite3.Row
                found = database.execute('SELECT * FROM "{}" ORDER BY rowid'.format(table.replace('"', '""')))
                for first in count(1, ROWS_PER_PIECE):
                    if not (rows := found.fetchmany(ROWS_PER_PIECE)):
                        return
                    data = json.dumps(list(map(dict, rows)), default=bytes.hex).encode()
                    yield Origin(f"{context.path}/{table}", first, "row"), Piece("rows", data)
        except sqlite3.Error as error:
            raise JobError(f"{file}: {error}.") from None

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        return enumerate(json.loads(piece.data))


class ShuffleLines(Augmenter[Document]):
    """Puts a document's lines in another order."""

    record_type = Document

    def augment(self, record: Document, rng: Random) -> Iterator[Document]:
        lines = record.text.split("\n")
        yield Document("\n".join(rng.sample(lines, len(lines))))


class Table(Text):
    """Rows of any columns, each as a document with a line for each value."""

    @classmethod
    def parse(cls, raw: object, options: Any, notes: Notes) -> Document:
        if not isinstance(raw, dict):
            raise Invalid("not a row")
        lines = [f"{column}: {value}" for column, value in raw.items() if value is not None]
        if not lines:
            raise Drop("empty row")
        return Document("\n".join(lines))
