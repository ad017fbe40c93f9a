"""The AgentRL layout as a queue. A lease is a `Record`'s field `headrace`, by the server's clock."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from bson import DBRef
from pymongo import UpdateOne
from pymongo.database import Database

from headrace.plugin import Origin, Piece
from headrace.plugin.queue import Lease, PendingRecord, Queue
from headrace.plugins.mongo.connection import Connection
from headrace.plugins.mongo.documents import Document, id_as_text, id_from_text, in_batches, pieces
from headrace.plugins.mongo.settings import MongoSettings
from headrace.store.paths import StorePath

FORMAT = 1

_RECORDS_AT_ONCE = 500
_IDS_AT_ONCE = 50_000
_CALL_FIELDS = dict.fromkeys(
    ("status", "request.messages", "request.tools", "response", "score", "advantage", "created_at_step"), True
)


class RecordQueue(Queue):
    settings: MongoSettings

    def __init__(self, path: str, settings: MongoSettings) -> None:
        self.settings, self._connection = settings, Connection(path, settings)
        self._do, self._split = self._connection.do, settings.split or "train"

    def list_pending(self, limit: int, holder: str | None = None) -> list[PendingRecord]:
        def read(database: Database[Any]) -> list[PendingRecord]:
            now, waiting = _now(database), []
            for record in database.Record.find(self._usable(limit), ["last_trained_step", "headrace"]):
                last, lease = record.get("last_trained_step"), record.get("headrace") or {}
                step = int(last) if isinstance(last, int | float) and last >= 0 else None
                is_leased = "token" in lease and (lease["until"] > now or lease["holder"] == holder)
                waiting.append(PendingRecord(id_as_text(record["_id"]), step, is_leased))
            return sorted(waiting, key=lambda each: each.id)

        return self._do(read)

    def claim(self, wanted: Lease, holder: str, limit: int, rested: int) -> Lease:
        """The server checks the conditions on each record as it changes it, so two holders never get one."""

        def take(database: Database[Any]) -> Lease:
            now, mine = _now(database), _held(wanted)
            free = {
                "headrace.until": {"$not": {"$gt": now}},
                "headrace.holder": {"$ne": holder},
                "last_trained_step": {"$not": {"$gt": max(rested, -1)}},
            }
            lease = {"format": FORMAT, "token": wanted.token, "holder": holder, "until": self._until(now)}
            result = database.Record.update_many(
                {"_id": mine["_id"], **self._usable(limit), **free}, {"$set": {"headrace": lease}}
            )
            if result.matched_count == len(wanted.ids):
                return wanted
            found = {id_as_text(record["_id"]) for record in database.Record.find(mine, {"_id": True})}
            return Lease(wanted.token, [key for key in wanted.ids if key in found])

        return self._do(take)

    def cut(self, ids: Sequence[str]) -> Iterator[tuple[Origin, Piece]]:
        step = self.global_step()
        records = (
            each for some in in_batches(ids, _RECORDS_AT_ONCE) for each in self._trajectories(some, step)
        )
        return pieces(f"{self._connection.shown}/Record", records)

    def renew(self, lease: Lease) -> bool:
        def extend(database: Database[Any]) -> bool:
            change = {"$set": {"headrace.until": self._until(_now(database))}}
            return database.Record.update_many(_held(lease), change).matched_count == len(lease.ids)

        return self._do(extend)

    def acknowledge(self, lease: Lease, step: int) -> None:
        # The count and the end of the lease are one change, so a second time finds nothing to count.
        count = {
            "$add": [{"$convert": {"input": "$trained_count", "to": "int", "onError": 0, "onNull": 0}}, 1]
        }
        change: list[Document] = [
            {"$set": {"trained_count": count, "last_trained_step": step}},
            {"$unset": "headrace"},
        ]
        self._do(lambda database: database.Record.update_many(_held(lease), change))

    def fail(self, token: str, reasons: Mapping[str, str]) -> None:
        changes = []
        for key, reason in reasons.items():
            note = {"format": {"$literal": FORMAT}, "reason": {"$literal": reason}, "status": "$status"}
            change: list[Document] = [
                {"$unset": "headrace"},
                {"$set": {"status": "failed", "headrace": note}},
            ]
            changes.append(UpdateOne(_held(Lease(token, [key])), change))
        if changes:
            self._do(lambda database: database.Record.bulk_write(changes, ordered=False))

    def requeue(self, lease: Lease) -> None:
        self._do(lambda database: database.Record.update_many(_held(lease), {"$unset": {"headrace": True}}))

    def release(self, holder: str, keep: Sequence[str]) -> None:
        held = {"headrace.holder": holder, "headrace.token": {"$nin": list(keep)}}
        self._do(lambda database: database.Record.update_many(held, {"$unset": {"headrace": True}}))

    def register_consumer(self, holder: str) -> None:
        self._do(
            lambda database: database.HeadraceRun.replace_one(
                {"_id": holder}, {"format": FORMAT}, upsert=True
            )
        )

    def has_consumer(self, holder: str) -> bool:
        return self._do(lambda database: database.HeadraceRun.find_one({"_id": holder})) is not None

    def samplers(self) -> int | None:
        return self._counter(f"{self._split}-running")

    def global_step(self) -> int:
        return self._counter("global_step") or 1

    def publish(self, global_step: int, weights: StorePath | None) -> None:
        """The weights go first, so a sampler that sees the step finds them."""

        def write(database: Database[Any]) -> None:
            if weights:
                newest = {"format": FORMAT, "global_step": global_step, "path": str(weights)}
                database.HeadraceWeights.replace_one({"_id": self._split}, newest, upsert=True)
            database.DistributedCounter.update_one(
                {"name": "global_step"}, {"$max": {"n": global_step}}, upsert=True
            )

        self._do(write)

    def close(self) -> None:
        self._connection.close()

    def _usable(self, limit: int) -> Document:
        usable = {
            "split": self._split,
            "status": {"$in": self.settings.statuses},
            "score": {"$ne": None},
            "trained_count": {"$not": {"$gte": limit}},  # a field that is missing has its default
        }
        return usable | ({"$and": [self.settings.query]} if self.settings.query else {})

    def _until(self, now: datetime) -> datetime:
        return now + timedelta(seconds=self.settings.lease_seconds)

    def _counter(self, name: str) -> int | None:
        found = self._do(lambda database: database.DistributedCounter.find_one({"name": name}))
        return None if found is None else int(found.get("n") or 0)

    def _trajectories(self, ids: Sequence[str], step: int) -> Iterator[tuple[str, Document | str]]:
        """Three queries, however many records and links there are."""
        keys = list(map(id_from_text, ids))
        records = self._by_id("Record", keys, {"task": True, "traj": True, "score": True})
        links = [
            _target(link) for r in records.values() if isinstance(r.get("traj"), list) for link in r["traj"]
        ]
        calls = self._by_id("DispatchedSamplingTask", links, _CALL_FIELDS)
        tasks = self._by_id("Task", [_target(r.get("task")) for r in records.values()], {"scores": True})
        for name, key in zip(ids, keys, strict=True):
            try:
                record = records[key]
                task, own = tasks[_target(record["task"])], [calls[_target(link)] for link in record["traj"]]
            except (KeyError, TypeError) as error:
                yield name, f"its `task` or `traj` is missing, or links to no document: {error}"
                continue
            for call in own:
                call.setdefault("created_at_step", 0)
                call.setdefault("status", None)
            rewards = {"reward": record.get("score"), "group_rewards": task.get("scores") or []}
            yield name, {"calls": own, "group": id_as_text(task["_id"]), "global_step": step, **rewards}

    def _by_id(self, collection: str, keys: list[Any], fields: Document) -> dict[Any, Document]:
        def read(database: Database[Any]) -> dict[Any, Document]:
            wanted = in_batches(list(dict.fromkeys(keys)), _IDS_AT_ONCE)
            cursors = (
                database[collection].find({"_id": {"$in": some}}, fields, batch_size=len(some))
                for some in wanted
            )
            return {document["_id"]: document for cursor in cursors for document in cursor}

        return self._do(read)


def _target(link: object) -> object:
    """A link that is of no use leads to None, which is no document's id."""
    key = link.id if isinstance(link, DBRef) else link
    return None if isinstance(key, dict | list) else key


def _held(lease: Lease) -> Document:
    return {"_id": {"$in": list(map(id_from_text, lease.ids))}, "headrace.token": lease.token}


def _now(database: Database[Any]) -> datetime:
    now: datetime = database.command("hello")["localTime"]
    return now
