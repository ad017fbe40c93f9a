"""Claiming and fetching in bulk beside one query at a time, and how the prefix merge scales.

python -m benchmarks.rollouts
"""

import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from typing import Any

import msgspec
import pymongo

from headrace.plugin import Notes
from headrace.plugin.queue import Lease
from headrace.plugins.mongo.queue import RecordQueue
from headrace.plugins.mongo.settings import MongoSettings
from headrace.plugins.rollouts.kind import Rollouts
from headrace.plugins.rollouts.settings import RolloutOptions
from tests.mongod import Mongod
from tests.plugins.rollouts.data import calls_of, write
from tests.support import chat

RECORDS, CALLS, RUNS = 4000, 4, 3


def trajectory(number: int, calls: int) -> dict[str, Any]:
    texts = (f"Turn {turn} of rollout {number}. " * 4 for turn in range(2 * calls))
    return chat(*texts, reward=number % 2, group=number // 8)


def in_bulk(uri: str) -> int:
    """As a run does it, through to the pieces that the steps read."""
    with closing(RecordQueue(uri, MongoSettings())) as queue:
        ids, size, fetched = [each.id for each in queue.list_pending(1)], queue.settings.round_size, 0
        for start in range(0, len(ids), size):
            lease = queue.claim(Lease(uuid.uuid4().hex, ids[start : start + size]), "benchmark", 1, 0)
            fetched += sum(len(origin.ids) for origin, _ in queue.cut(lease.ids))
    return fetched


def singly(journal: bool) -> Callable[[str], int]:
    def consume(uri: str) -> int:
        with pymongo.MongoClient(uri, journal=journal) as client:
            database, fetched = client.get_default_database(), 0
            free = {"split": "train", "status": "ready", "score": {"$ne": None}}
            while record := database.Record.find_one_and_update(free, {"$set": {"status": "claimed"}}):
                fetched += all(database.dereference(link) for link in [record["task"], *record["traj"]])
        return fetched

    return consume


def rate(server: Mongod, consume: Callable[[str], int]) -> float:
    database = server.client[uuid.uuid4().hex]
    write(database, [trajectory(number, CALLS) for number in range(RECORDS)])
    database.Record.create_index(["split", "status"])  # so that the single claims need no scan
    start = time.perf_counter()
    if consume(f"{server.uri}/{database.name}") != RECORDS:
        raise SystemExit("Not every record was fetched once.")
    return RECORDS / (time.perf_counter() - start)


def nanoseconds_per_byte(calls: int) -> float:
    """To decode, merge and validate about 100 MB of trajectories."""
    data = msgspec.json.encode({"calls": calls_of(trajectory(0, calls)["messages"]), "reward": 1})
    repeats, options, start = 10**8 // len(data), RolloutOptions(), time.perf_counter()
    for _ in range(repeats):
        (thread,) = Rollouts.parse(msgspec.json.decode(data), options, Notes()).threads
        assert len(thread.replies) == calls
    return (time.perf_counter() - start) / (repeats * len(data)) * 1e9


if __name__ == "__main__":
    sides = {"In bulk": in_bulk, "Singly": singly(True), "Singly, without the journal": singly(False)}
    with tempfile.TemporaryDirectory() as folder, Mongod(folder) as server:
        runs = [[rate(server, side) for side in sides.values()] for _ in range(RUNS)]
    rates = list(map(statistics.median, zip(*runs, strict=True)))
    for name, each in zip(sides, rates, strict=True):
        print(f"{name}: {each:,.0f} records a second, {rates[0] / each:.1f}x")
    costs = [statistics.median(nanoseconds_per_byte(calls) for _ in range(RUNS)) for calls in (12, 120)]
    print(
        f"Merging 12 and 120 calls: {costs[0]:.1f} and {costs[1]:.1f} ns a byte, {costs[1] / costs[0]:.2f}x"
    )
    sys.exit(0 if rates[0] >= 10 * max(rates[1:]) and costs[1] <= 1.5 * costs[0] else "A target was missed.")
