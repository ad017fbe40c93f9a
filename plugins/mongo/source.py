"""The MongoDB source. Its module loads with every job, so it imports `pymongo` only when it is used."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from headrace.plugin import Notes, Origin, Piece, Source, SourceContext
from headrace.plugin.queue import Queue
from headrace.plugins.mongo.address import SCHEMES, uri_of
from headrace.plugins.mongo.settings import MongoSettings
from headrace.plugins.sources import formats
from headrace.strings.urls import scheme

_AT_ONCE = 2000


class Mongo(Source):
    """MongoDB: a plain `collection`, or rollouts in the AgentRL layout, which are trained in rounds."""

    Settings = MongoSettings
    schemes = SCHEMES

    def check(self, context: SourceContext) -> None:
        if scheme(context.path) == "mongodb+env":
            uri_of(context.path)

    @classmethod
    def leases(cls, settings: MongoSettings) -> bool:
        return not settings.collection

    def queue(self, context: SourceContext) -> Queue:
        from headrace.plugins.mongo.queue import RecordQueue

        return RecordQueue(context.path, self.settings)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        if self.settings.collection:
            yield from self._collection(context.path)
            return
        with closing(self.queue(context)) as queue:
            yield from queue.cut([each.id for each in queue.list_pending(self.settings.max_trained_count)])

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        return formats.read(piece)

    def _collection(self, path: str) -> Iterator[tuple[Origin, Piece]]:
        """In order of id, so that new documents change only the last part."""
        from headrace.plugins.mongo.connection import Connection
        from headrace.plugins.mongo.documents import id_as_text, in_batches, pieces

        name, split = self.settings.collection, self.settings.split
        query = self.settings.query | ({"split": split} if split else {})
        with closing(Connection(path, self.settings)) as connection:

            def find(wanted: dict[str, Any], fields: list[str] | None) -> list[Any]:
                return connection.do(lambda database: list(database[name].find(wanted, fields).sort("_id")))

            batches = in_batches([each["_id"] for each in find(query, ["_id"])], _AT_ONCE)
            documents = (each for some in batches for each in find({"_id": {"$in": some}}, None))
            yield from pieces(
                f"{connection.shown}/{name}", ((id_as_text(d.pop("_id")), d) for d in documents)
            )
