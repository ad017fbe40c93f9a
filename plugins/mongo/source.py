"""The MongoDB source. Every job imports this module, so `pymongo` is imported only inside methods."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from headrace.plugin import Notes, Origin, Piece, Source, SourceContext
from headrace.plugin.queue import Queue
from headrace.plugins.mongo.address import SCHEMES, resolve_uri
from headrace.plugins.mongo.settings import MongoSettings
from headrace.plugins.sources import formats
from headrace.strings.urls import scheme

_MAX_DOCUMENTS_PER_QUERY = 2000


class Mongo(Source):
    """MongoDB: a plain `collection`, or rollouts in the AgentRL layout, which are trained in rounds.

    A plain collection is read in full and never changed. Without `collection`, records are leased from a
    `RecordQueue`, which writes to the database.
    """

    Settings = MongoSettings
    schemes = SCHEMES

    def check(self, context: SourceContext) -> None:
        if scheme(context.path) == "mongodb+env":
            resolve_uri(context.path)  # raises if the variable is not set

    @classmethod
    def leases(cls, settings: MongoSettings) -> bool:
        return not settings.collection

    def queue(self, context: SourceContext) -> Queue:
        from headrace.plugins.mongo.queue import RecordQueue

        return RecordQueue(context.path, self.settings)

    def cut(self, context: SourceContext) -> Iterator[tuple[Origin, Piece]]:
        if self.settings.collection:
            yield from self._cut_collection(context.path)
            return
        with closing(self.queue(context)) as queue:
            pending = queue.list_pending(self.settings.max_trained_count)
            yield from queue.cut([record.id for record in pending])

    @staticmethod
    def read(piece: Piece, notes: Notes) -> Iterator[tuple[int, object]]:
        return formats.read(piece)

    def _cut_collection(self, path: str) -> Iterator[tuple[Origin, Piece]]:
        """Yield a plain collection in order of `_id`, so that new documents change only the last part."""
        from headrace.plugins.mongo.connection import Connection
        from headrace.plugins.mongo.documents import batched, id_to_text, to_pieces

        name = self.settings.collection
        query = dict(self.settings.query)
        if self.settings.split:
            query["split"] = self.settings.split
        with closing(Connection(path, self.settings)) as connection:

            def find(match: dict[str, Any], projection: list[str] | None) -> list[Any]:
                return connection.run(
                    lambda database: list(database[name].find(match, projection).sort("_id"))
                )

            batches = batched(
                [document["_id"] for document in find(query, ["_id"])], _MAX_DOCUMENTS_PER_QUERY
            )
            documents = (document for batch in batches for document in find({"_id": {"$in": batch}}, None))
            records = ((id_to_text(document.pop("_id")), document) for document in documents)
            yield from to_pieces(f"{connection.redacted_path}/{name}", records)
