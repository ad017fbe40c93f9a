"""A queue of rollouts in a MongoDB database that has the AgentRL layout.

A lease is stored in the field `headrace` of each `Record` that it covers: a token, a holder and an expiry
time. Times come from the server's clock, so the trainers' clocks need not agree.
docs/reference/data/rollouts.md lists the collections.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from bson import DBRef
from pymongo import UpdateOne
from pymongo.database import Database

from headrace.plugin import Origin, Piece
from headrace.plugin.queue import Lease, PendingRecord, Queue
from headrace.plugins.mongo.connection import Connection
from headrace.plugins.mongo.documents import (
    Document,
    batched,
    id_from_text,
    id_to_text,
    normalize_id,
    to_pieces,
)
from headrace.plugins.mongo.settings import MongoSettings
from headrace.store.paths import StorePath

FORMAT = 1
"""The version of the fields and documents that Headrace adds to the database."""

_MAX_RECORDS_PER_BATCH = 500
_MAX_IDS_PER_QUERY = 50_000
_CALL_PROJECTION = dict.fromkeys(
    ("status", "request.messages", "request.tools", "response", "score", "advantage", "created_at_step"), True
)


class RecordQueue(Queue):
    """The `Record` collection as a queue. `Queue` documents the methods.

    Every write is idempotent, because the connection repeats it after an outage.
    """

    settings: MongoSettings

    def __init__(self, path: str, settings: MongoSettings) -> None:
        self.settings = settings
        self._connection = Connection(path, settings)
        self._run = self._connection.run
        self._split = settings.split or "train"

    def list_pending(self, limit: int, holder: str | None = None) -> list[PendingRecord]:
        def find(database: Database[Any]) -> list[PendingRecord]:
            now = _server_time(database)
            pending = []
            for record in database.Record.find(
                self._eligible_query(limit), ["last_trained_step", "headrace"]
            ):
                step = record.get("last_trained_step")
                last_step = int(step) if isinstance(step, int | float) and step >= 0 else None
                lease = record.get("headrace") or {}
                is_leased = "token" in lease and (lease["until"] > now or lease["holder"] == holder)
                pending.append(PendingRecord(id_to_text(record["_id"]), last_step, is_leased))
            return sorted(pending, key=lambda record: record.id)

        return self._run(find)

    def claim(self, wanted: Lease, holder: str, limit: int, rested: int) -> Lease:
        """Lease those of the requested records that are still free.

        The server checks and updates each record atomically, so two holders never get the same one.
        """

        def update(database: Database[Any]) -> Lease:
            now = _server_time(database)
            leased = _lease_query(wanted)
            free = {
                "headrace.until": {"$not": {"$gt": now}},
                "headrace.holder": {"$ne": holder},
                "last_trained_step": {"$not": {"$gt": max(rested, -1)}},
            }
            lease = {"format": FORMAT, "token": wanted.token, "holder": holder, "until": self._expiry(now)}
            result = database.Record.update_many(
                {"_id": leased["_id"], **self._eligible_query(limit), **free}, {"$set": {"headrace": lease}}
            )
            if result.matched_count == len(wanted.ids):
                return wanted
            claimed = {id_to_text(record["_id"]) for record in database.Record.find(leased, {"_id": True})}
            return Lease(wanted.token, [record_id for record_id in wanted.ids if record_id in claimed])

        return self._run(update)

    def cut(self, ids: Sequence[str]) -> Iterator[tuple[Origin, Piece]]:
        step = self.global_step()
        batches = batched(ids, _MAX_RECORDS_PER_BATCH)
        records = (record for batch in batches for record in self._load_trajectories(batch, step))
        return to_pieces(f"{self._connection.redacted_path}/Record", records)

    def renew(self, lease: Lease) -> bool:
        def extend(database: Database[Any]) -> bool:
            update = {"$set": {"headrace.until": self._expiry(_server_time(database))}}
            return database.Record.update_many(_lease_query(lease), update).matched_count == len(lease.ids)

        return self._run(extend)

    def acknowledge(self, lease: Lease, step: int) -> None:
        # One update both raises the count and ends the lease, so a repeated call matches no record.
        count = {
            "$add": [{"$convert": {"input": "$trained_count", "to": "int", "onError": 0, "onNull": 0}}, 1]
        }
        pipeline: list[Document] = [
            {"$set": {"trained_count": count, "last_trained_step": step}},
            {"$unset": "headrace"},
        ]
        self._run(lambda database: database.Record.update_many(_lease_query(lease), pipeline))

    def fail(self, token: str, reasons: Mapping[str, str]) -> None:
        """Set each record's status to `failed`, and replace its lease by the reason and its former status."""
        updates = []
        for record_id, reason in reasons.items():
            failure = {"format": {"$literal": FORMAT}, "reason": {"$literal": reason}, "status": "$status"}
            pipeline: list[Document] = [
                {"$unset": "headrace"},
                {"$set": {"status": "failed", "headrace": failure}},
            ]
            updates.append(UpdateOne(_lease_query(Lease(token, [record_id])), pipeline))
        if updates:
            self._run(lambda database: database.Record.bulk_write(updates, ordered=False))

    def requeue(self, lease: Lease) -> None:
        self._end_leases(_lease_query(lease))

    def release(self, holder: str, keep: Sequence[str]) -> None:
        self._end_leases({"headrace.holder": holder, "headrace.token": {"$nin": list(keep)}})

    def register_consumer(self, holder: str) -> None:
        self._run(
            lambda database: database.HeadraceRun.replace_one(
                {"_id": holder}, {"format": FORMAT}, upsert=True
            )
        )

    def has_consumer(self, holder: str) -> bool:
        return self._run(lambda database: database.HeadraceRun.find_one({"_id": holder})) is not None

    def samplers(self) -> int | None:
        return self._read_counter(f"{self._split}-running")

    def global_step(self) -> int:
        return self._read_counter("global_step") or 1

    def publish(self, global_step: int, weights: StorePath | None) -> None:
        """Write the weights' path and then the step, so that a sampler that sees the step finds them."""

        def write(database: Database[Any]) -> None:
            if weights:
                newest = {"format": FORMAT, "global_step": global_step, "path": str(weights)}
                database.HeadraceWeights.replace_one({"_id": self._split}, newest, upsert=True)
            database.DistributedCounter.update_one(
                {"name": "global_step"}, {"$max": {"n": global_step}}, upsert=True
            )

        self._run(write)

    def close(self) -> None:
        self._connection.close()

    def _eligible_query(self, max_trained_count: int) -> Document:
        """Return the filter for the records that may still be trained, whether or not they are leased."""
        query: Document = {
            "split": self._split,
            "status": {"$in": self.settings.statuses},
            "score": {"$ne": None},
            "trained_count": {"$not": {"$gte": max_trained_count}},  # unlike $lt, matches a missing field
        }
        if self.settings.query:
            query["$and"] = [self.settings.query]
        return query

    def _expiry(self, now: datetime) -> datetime:
        return now + timedelta(seconds=self.settings.lease_seconds)

    def _end_leases(self, query: Document) -> None:
        self._run(lambda database: database.Record.update_many(query, {"$unset": {"headrace": True}}))

    def _read_counter(self, name: str) -> int | None:
        """Return the value of a `DistributedCounter`, or None if there is none of that name."""
        counter = self._run(lambda database: database.DistributedCounter.find_one({"name": name}))
        return None if counter is None else int(counter.get("n") or 0)

    def _load_trajectories(self, ids: Sequence[str], step: int) -> Iterator[tuple[str, Document | str]]:
        """Yield each id with its rollout, or with an error message if one of its references is broken.

        A rollout joins a `Record` with its model calls and its `Task`. Each of the three collections is
        queried for the whole batch, rather than once for each record.
        """
        keys = list(map(id_from_text, ids))
        records = self._find_by_id("Record", keys, {"task": True, "traj": True, "score": True})
        trajectories = [record["traj"] for record in records.values() if isinstance(record.get("traj"), list)]
        call_keys = [_referenced_id(reference) for trajectory in trajectories for reference in trajectory]
        calls_by_id = self._find_by_id("DispatchedSamplingTask", call_keys, _CALL_PROJECTION)
        task_keys = [_referenced_id(record.get("task")) for record in records.values()]
        tasks_by_id = self._find_by_id("Task", task_keys, {"scores": True})
        for record_id, key in zip(ids, keys, strict=True):
            try:
                record = records[key]
                task = tasks_by_id[_referenced_id(record["task"])]
                calls = [calls_by_id[_referenced_id(reference)] for reference in record["traj"]]
            except (KeyError, TypeError) as error:
                yield record_id, f"its `task` or `traj` is missing, or links to no document: {error}"
                continue
            for call in calls:
                call.setdefault("created_at_step", 0)
                call.setdefault("status", None)
            rollout = {
                "calls": calls,
                "group": id_to_text(task["_id"]),
                "global_step": step,
                "reward": record.get("score"),
                "group_rewards": task.get("scores") or [],
            }
            yield record_id, rollout

    def _find_by_id(self, collection: str, keys: list[Any], projection: Document) -> dict[Any, Document]:
        """Return the documents whose `_id` is in `keys`, by `_id`."""

        def find(database: Database[Any]) -> dict[Any, Document]:
            cursors = (
                database[collection].find({"_id": {"$in": batch}}, projection, batch_size=len(batch))
                for batch in batched(list(dict.fromkeys(keys)), _MAX_IDS_PER_QUERY)
            )
            return {normalize_id(document["_id"]): document for cursor in cursors for document in cursor}

        return self._run(find)


def _referenced_id(reference: object) -> object:
    """Return the `_id` in a DBRef or a bare reference. A malformed one gives None, which matches nothing."""
    key = reference.id if isinstance(reference, DBRef) else reference
    return None if isinstance(key, dict | list) else normalize_id(key)


def _lease_query(lease: Lease) -> Document:
    """Return the filter for those of the lease's records that still carry its token."""
    return {"_id": {"$in": list(map(id_from_text, lease.ids))}, "headrace.token": lease.token}


def _server_time(database: Database[Any]) -> datetime:
    now: datetime = database.command("hello")["localTime"]
    return now
