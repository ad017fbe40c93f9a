import gzip
import json
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime

import pytest
from bson import Binary, DBRef, Decimal128, Int64, ObjectId
from hypothesis import given
from hypothesis import strategies as st

from headrace.plugin.queue import Lease
from headrace.plugins.mongo.documents import id_from_text, id_to_text
from headrace.plugins.mongo.queue import RecordQueue
from headrace.plugins.mongo.settings import MongoSettings
from tests.mongod import Mongod
from tests.plugins.rollouts.data import quiz, write
from tests.plugins.rollouts.test_files import TAU, tau_bench
from tests.rounds.queues import TRAIN, counts, history
from tests.support import chat, sums
from tests.training.runs import during_step


def test_tau_bench_as_calls_merges_back_and_gives_the_samples_of_the_file(project, mongod, database):
    def samples(source):
        found = project.job(kind="rollouts", sources=[source], drop_zero_advantage=False, **TAU).inspect()
        return [(each["input_ids"], each["trained"], each["advantages"]) for each in found]

    with gzip.open(next(tau_bench()["path"].iterdir())) as file:
        write(
            database,
            [{"messages": r["traj"], "group": r["task_id"], "reward": r["reward"]} for r in json.load(file)],
        )
    merged = samples(f"{mongod.uri}/{database.name}")
    assert len(merged) == 200
    assert merged == samples(tau_bench())
    assert counts(database) == {0: 200}


def test_a_plain_collection_serves_any_kind_and_is_not_changed(fresh, mongod, database, monkeypatch):
    extras = {
        "at": datetime(2026, 1, 1),
        "n": Int64(3),
        "cost": Decimal128("1.5"),
        "link": DBRef("a", 1),
        "raw": b"\xff",
    }
    database.chats.insert_many(
        [each | extras | {"_id": n, "split": "a"} for n, each in enumerate([*sums(3), chat("q")])]
    )
    database.chats.insert_one(chat("other", "split"))
    monkeypatch.setenv("CHATS", f"{mongod.uri}/{database.name}")
    before = list(database.chats.find())
    ids = fresh.job(sources=[{"path": "mongodb+env://CHATS", "collection": "chats", "split": "a"}]).ids()
    assert [drop["record"] for drop in fresh.drops()] == ["mongodb+env://CHATS/chats#3"]
    assert (ids, before) == (fresh.job(sums(3)).ids(), list(database.chats.find()))

    database.runs.insert_many(quiz(2))
    source = {"path": mongod.uri, "database": database.name, "collection": "runs"}
    assert [s["advantages"] for s in fresh.job(kind="rollouts", sources=[source]).inspect()] == [
        [-0.5],
        [0.5],
    ] * 2


@given(
    st.builds(ObjectId) | st.integers(-(2**40), 2**40) | st.text() | st.text("0a", min_size=22, max_size=24)
)
def test_any_id_survives_as_text(value):
    assert id_from_text(id_to_text(value)) == value


def test_only_eligible_records_are_trained_and_a_second_run_has_nothing_to_do(queued, database):
    eligible = write(database, quiz(3)) + write(
        database, quiz(1, 3), status="abandoned", trained_count=0, last_trained_step=-1
    )
    for keys in ({"status": "running"}, {"split": "test"}, {"score": None}, {"trained_count": 1}):
        write(database, quiz(1, 9), **keys)
    report = queued().report("run")
    assert history(report) == dict.fromkeys(map(str, eligible), 1)
    assert (report["rounds"]["count"], report["rounds"]["records"]["kept"], counts(database)) == (
        2,
        8,
        {1: 10, 0: 6},
    )
    assert database.DistributedCounter.find_one({"name": "global_step"})["n"] == report["steps"] + 1
    assert max(database.Record.distinct("last_trained_step")) == report["steps"]

    assert queued().report("run")["model"] == report["model"]
    write(database, quiz(1, 20))
    assert queued().report("run")["rounds"]["records"]["read"] == 2


def test_two_consumers_never_hold_the_same_record(mongod, database):
    ids = list(map(str, write(database, quiz(300))))

    def consume(holder):
        taken, order = [], random.Random(holder)
        with closing(RecordQueue(f"{mongod.uri}/{database.name}", MongoSettings())) as queue:
            while free := [each.id for each in queue.list_pending(1) if not each.is_leased]:
                wanted = Lease(
                    f"{holder} {len(taken)} {order.random()}", order.sample(free[:60], min(len(free), 40))
                )
                taken += queue.claim(wanted, holder, 1, 0).ids
        return taken

    with ThreadPoolExecutor(3) as threads:
        taken = list(threads.map(consume, "abc"))
    assert sorted(key for each in taken for key in each) == ids
    assert sum(map(bool, taken)) > 1


def test_a_lease_runs_out_unless_it_is_renewed_and_is_acknowledged_once(mongod, database):
    ids = list(map(str, write(database, quiz(1))))
    with closing(RecordQueue(f"{mongod.uri}/{database.name}", MongoSettings(lease_seconds=60))) as queue:
        first = queue.claim(Lease("first", ids), "a", 1, 0)
        assert queue.claim(Lease("second", ids), "b", 1, 0).ids == []
        database.Record.update_many({}, {"$set": {"headrace.until": datetime(2000, 1, 1)}})
        second = queue.claim(Lease("second", ids), "b", 1, 0)
        assert (queue.renew(first), queue.renew(second)) == (False, True)
        for lease in (first, second, second):
            queue.acknowledge(lease, 1)
    assert counts(database) == {1: 2}


# The checkpoint itself counts how often the model has met each record, so this does not trust the journal.
# Each killed trainer is a fork of one process that has done the imports.


def test_an_outage_is_waited_out_for_a_bounded_time(fresh, mongod, tmp_path_factory, monkeypatch):
    with Mongod(tmp_path_factory.mktemp("brief")) as own:
        write(own.client.db, quiz(4))
        during_step(monkeypatch, 0, own.kill)
        result = fresh.job(
            kind="rollouts", sources=[{"path": f"{own.uri}/db", "reconnect_seconds": 0.5}]
        ).cli("run")
    assert (result.code, "Trying again for 0.5 s" in result.err) == (1, True)
    assert "does not answer" in result.err.splitlines()[-1]


@pytest.mark.parametrize("password", ["hunter2", "hun/ter2?x", "hun@ter2"])
def test_a_password_reaches_no_message_or_file(fresh, mongod, database, password):
    database.command("createUser", "me", pwd="hunter2", roles=["readWrite"])
    write(database, quiz(2))
    uri = f"{mongod.uri.replace('://', f'://me:{password}@')}/{database.name}"
    results = [fresh.job(kind="rollouts", sources=[uri], train=TRAIN).cli("run", "--json")]
    results.append(fresh.cli("prepare", "--set", f"sources.0.path={uri}", direct=False))
    results.append(fresh.job(kind="rollouts", sources=uri).cli("prepare"))
    assert [result.code for result in results] == [0 if password == "hunter2" else 2, 2, 2]
    assert not [result for result in results if "ter2" in result.out + result.err]
    assert not [path for path in fresh.store.rglob("*") if path.is_file() and b"ter2" in path.read_bytes()]


def test_a_run_never_takes_over_its_own_lease(mongod, database):
    ids = list(map(str, write(database, quiz(1))))
    with closing(RecordQueue(f"{mongod.uri}/{database.name}", MongoSettings())) as queue:
        queue.claim(Lease("first", ids), "a", 1, 0)
        database.Record.update_many({}, {"$set": {"headrace.until": datetime(2000, 1, 1)}})
        assert [[each.is_leased for each in queue.list_pending(1, holder)] for holder in "ab"] == [
            [True] * 2,
            [False] * 2,
        ]
        assert queue.claim(Lease("second", ids), "a", 1, 0).ids == []


def test_a_bad_name_is_a_fault_of_the_job(queued):
    assert "cannot contain" in queued(database="a.b").refusal()


@pytest.mark.parametrize("option", ["", "?uuidRepresentation=standard"])
def test_an_id_may_be_a_uuid(fresh, mongod, database, option):
    def new_id():
        return Binary.from_uuid(uuid.uuid4())

    path = f"{mongod.uri}/{database.name}{option}"
    database.chats.insert_many([each | {"_id": new_id()} for each in sums(3)])
    assert sorted(fresh.job(sources=[{"path": path, "collection": "chats"}]).ids()) == sorted(
        fresh.job(sums(3)).ids()
    )

    write(database, quiz(2))
    records = [record | {"_id": new_id()} for record in database.Record.find()]
    database.Record.drop()
    database.Record.insert_many(records)
    fresh.job(kind="rollouts", sources=[{"path": path, "round_size": 4}], seq_len=48, train=TRAIN).report(
        "run"
    )
    assert counts(database) == {1: 4}
