import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

from tests.plugins.rollouts.data import quiz, rollout, write
from tests.rounds.queues import counts, history
from tests.training.runs import during_step, interrupt, logged, weights


def test_an_empty_queue_is_a_fault_of_the_job(queued):
    assert "no record is eligible" in queued().refusal("run")


def test_epochs_are_passes_over_a_snapshot_and_a_cool_down_is_not_the_end(queued, database, monkeypatch):
    ids = write(database, quiz(3))
    during_step(monkeypatch, 1, lambda: write(database, quiz(1, 3)))
    report = queued({"epochs": 2}, max_trained_count=2, retrained_interval=50).report("run")
    assert (history(report), counts(database)) == (dict.fromkeys(map(str, ids), 4), {4: 6, 0: 2})


def test_a_record_rests_between_two_trainings(queued, database):
    write(database, quiz(8))
    report = queued({"checkpoint_every": 1}, max_trained_count=2, retrained_interval=3, round_size=2).report(
        "run"
    )
    steps = {}
    for path in sorted(Path(report["model"]).parent.glob("rounds/0*.json")):
        entry = json.loads(path.read_text())
        for key in entry["ids"]:
            steps.setdefault(key, []).append(entry["last_step"])
    assert len(steps) == 16
    assert all(second - first >= 3 for first, second in steps.values())


def test_a_record_that_cannot_be_converted_is_marked_and_the_rest_go_on(queued, database):
    bad = [
        rollout({"role": "robot", "content": "q"}, "a", 1, group=9),
        rollout("q", "long " * 99, 0, group=9),
        *quiz(1, 8),
    ]
    broken = write(database, bad)[:3]
    database.DispatchedSamplingTask.delete_one({"_id": database.Record.find_one(broken[2])["traj"][0].id})
    write(database, [*quiz(2), rollout("q", "a", 1, group=7), rollout("q", "b", 1, group=7)])
    records = queued().report("run")["rounds"]["records"]
    assert (records["read"], records["kept"], records["dropped"]["zero advantage"]) == (10, 5, 2)
    failed = {
        each["_id"]: each["headrace"]["reason"].partition(":")[0]
        for each in database.Record.find({"status": "failed"})
    }
    assert failed == dict(zip(broken, ["unknown role", "too long", "malformed row"], strict=True))
    assert counts(database) == {1: 7, 0: 3}


def test_steps_end_with_a_round_and_what_was_prepared_ahead_is_given_back(queued, database):
    write(database, quiz(10))
    report = queued({"steps": 3, "rows_per_step": 1}, round_size=2, rounds_ahead=3).report("run")
    assert (report["steps"], counts(database)) == (4, {1: 4, 0: 16})


def test_nothing_is_acknowledged_before_its_checkpoint_and_only_set_rounds_are_ahead(
    queued, database, monkeypatch
):
    write(database, quiz(10))
    seen = []

    def look():
        is_leased = {"headrace.token": {"$exists": True}}
        deadline = time.monotonic() + 30
        while database.Record.count_documents(is_leased) < 12 and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.3)
        seen.extend(
            [
                database.Record.count_documents(is_leased),
                database.Record.count_documents({"trained_count": 1}),
            ]
        )

    during_step(monkeypatch, 3, look)  # in the second round
    queued({"checkpoint_every": 50}).report("run")
    assert seen == [12, 0]


def test_leases_are_renewed_while_a_round_trains(queued, database, monkeypatch):
    write(database, quiz(2))
    ends = []

    def wait():
        time.sleep(2.5)
        ends.append(database.Record.find_one()["headrace"]["until"] - database.command("hello")["localTime"])

    during_step(monkeypatch, 0, wait)
    queued(lease_seconds=2).report("run")
    assert ends[0].total_seconds() > 0


def test_a_round_whose_lease_was_lost_leaves_no_trace_in_the_model(queued, database, monkeypatch):
    write(database, quiz(2))

    def steal():
        stolen = {"$set": {"trained_count": 1}, "$unset": {"headrace": True}}
        return database.Record.update_one({}, stolen)

    during_step(monkeypatch, 0, steal)
    result = queued().cli("run", "--json")
    report = json.loads(result.out)
    assert "Round 1 is discarded" in result.err
    assert (len(history(report)), report["rounds"]["count"], counts(database)) == (3, 1, {1: 4})


def test_a_resume_replays_its_rounds_to_the_same_weights(queued, database, monkeypatch):
    write(database, quiz(6))
    untouched = list(database.Record.find())
    job = queued(rounds_ahead=3)
    whole = weights(job.report("run"))
    database.DistributedCounter.drop()
    database.Record.drop()
    database.Record.insert_many(untouched)
    job.store = job.folder / "other"
    during_step(monkeypatch, 0, lambda: time.sleep(1))  # all three rounds are leased by now
    for step in (1, 3):
        interrupt(job, monkeypatch, step)
    assert weights(job.report("run")) == whole


COUNTING = """
import itertools, os, signal, threading, torch
from headrace.plugins.mongo.queue import RecordQueue
from headrace.plugins.objectives.policy import Grpo
from headrace.runs.journal import Journal
from headrace.training.checkpoints import Checkpoints

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def fatal(owner, name, before):
    original, calls = getattr(owner, name), itertools.count(1)
    def wrapped(*args):
        is_fatal = next(calls) == 2  # another thread may call before this call ends
        if before and is_fatal:
            die()
        result = original(*args)
        return die() if is_fatal else result
    setattr(owner, name, wrapped)

class Counting(Grpo):
    @classmethod
    def learner(cls, settings, setup):
        learner = super().learner(settings, setup)
        learner.module.register_buffer("met", torch.zeros(99))
        terms, moment = learner.terms, os.environ.get("MOMENT", "").split()
        def counting(batch):
            ids = batch["reply_ids"]
            for row, column in (ids.diff(prepend=ids[:, :1]) > 0).nonzero():
                learner.module.met[int(batch["rewards"][row, column])] += 1
            return terms(batch)
        learner.terms = counting
        if len(moment) == 1:
            threading.Timer(float(moment[0]), die).start()
        elif moment:
            fatal(globals()[moment[0]], moment[1], moment[2] == "before")
        return learner
"""


TRAINERS = """
import os, sys
import headrace.plugins.rollouts.learner, headrace.rounds.leader, headrace.training.builder, transformers
from headrace.cli.main import main
transformers.LlamaForCausalLM
for moment in sys.argv[1].split(","):
    os.environ["MOMENT"] = moment
    if not (child := os.fork()):
        os._exit(main(sys.argv[2:]))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def counted(job, database, records):
    """Each reward is its record's number."""
    job.write("counting.py", COUNTING)
    write(database, [each | {"reward": n} for n, each in enumerate(quiz(records // 2))])
    return job


def met(report, records):
    return load_file(Path(report["model"]) / "model.safetensors")["met"][:records].tolist()


def test_a_trainer_that_is_killed_again_and_again_trains_each_record_exactly_as_often_as_it_should(
    queued, database
):
    job = counted(queued({"objective": "counting:Counting"}, max_trained_count=2), database, 96)
    job.report("evaluate")
    places = ["RecordQueue claim", "RecordQueue acknowledge", "Journal write", "Checkpoints save"]
    chance = random.Random(0)
    moments = [f"{place} {when}" for place in places for when in ("before", "after")] + [
        f"{chance.uniform(0, 0.4):.2f}" for _ in range(6)
    ]
    arguments = job.arguments("run", "--direct", "--workers", 1)
    done = subprocess.run(
        [sys.executable, "-c", TRAINERS, ",".join(moments), *arguments], capture_output=True, text=True
    )
    assert done.stdout.split()[:10] == ["-9"] * 10, done.stderr
    assert set(done.stdout.split()) <= {"-9", "0"}, done.stderr
    report = job.report("run")
    assert (met(report, 96), counts(database), set(history(report).values())) == ([2] * 96, {2: 96}, {2})


def test_a_restart_of_mongod_costs_no_record(queued, mongod, database, monkeypatch):
    job = counted(queued({"objective": "counting:Counting"}, max_trained_count=2), database, 24)
    database.client.admin.command("fsync")
    back = threading.Timer(1, mongod.start)
    during_step(monkeypatch, 5, lambda: (mongod.kill(), back.start()))
    report = job.report("run")
    back.join()
    assert (met(report, 24), counts(database)) == ([2] * 24, {2: 24})


def test_two_trainers_share_the_records_between_them(queued, database):
    job = counted(queued({"objective": "counting:Counting"}, round_size=2), database, 96)
    commands = [
        [
            sys.executable,
            "-m",
            "headrace",
            *job.arguments("run", "--direct", "--json", "--set", f"seed={n}", "--set", f"name={n}"),
        ]
        for n in (1, 2)
    ]
    database.DistributedCounter.insert_one({"name": "train-running", "n": 1})
    database.Record.update_many({}, {"$set": {"status": "running"}})
    flags = ["--workers", "1", "--set", "sources.0.follow=true"]
    trainers = [subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) for command in commands]
    while len(list(job.store.glob("runs/*/weights"))) < 2:
        assert [trainer.poll() for trainer in trainers] == [None, None]
        time.sleep(0.1)
    database.Record.update_many({}, {"$set": {"status": "ready"}})
    database.DistributedCounter.update_one({"name": "train-running"}, {"$set": {"n": 0}})
    first, second = (met(json.loads(trainer.communicate()[0]), 96) for trainer in trainers)
    assert [a + b for a, b in zip(first, second, strict=True)] == [1] * 96


@pytest.mark.parametrize("train", [{}, {"lora": {"rank": 2}}])
def test_follow_trains_what_a_sampler_writes_from_the_published_weights_and_ends_with_it(
    queued, database, train
):
    seen = []

    def sample():
        database.DistributedCounter.insert_one({"name": "train-running", "n": 1})
        try:
            for number in range(3):
                while not (
                    newest := database.HeadraceWeights.find_one(
                        {"global_step": {"$gt": max(seen, default=0)}}
                    )
                ):
                    time.sleep(0.05)
                seen.append(newest["global_step"])
                write(database, quiz(2, 2 * number))
            write(database, quiz(1, 9))
        finally:
            database.DistributedCounter.update_one({"name": "train-running"}, {"$set": {"n": 0}})

    threading.Thread(target=sample, daemon=True).start()
    report = queued(train, follow=True).report("run")
    assert (seen, counts(database)) == ([1, 3, 5], {1: 14})
    published, final = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        for folder in (database.HeadraceWeights.find_one()["path"], report["model"])
    )
    ids = published.dummy_inputs["input_ids"]
    assert published(ids).logits.allclose(final(ids).logits, atol=1e-4)


def test_a_setting_that_fails_every_record_leaves_the_queue_as_it_was(queued, database):
    write(database, quiz(4), trained_count="0")
    assert "they are left as they were" in queued(round_size=8).refusal("run", "--set", "seq_len=4")
    assert queued().report("run")["rounds"]["records"]["kept"] == 8


def test_a_record_that_the_job_cannot_handle_does_not_block_the_others(queued, database, monkeypatch):
    write(database, quiz(2))
    pictured = rollout(
        {"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}, "a", 1, group=9
    )
    running = database.DistributedCounter.insert_one({"name": "train-running", "n": 1}).inserted_id

    def finish():
        write(database, [pictured, *quiz(1, 9)], status="abandoned")
        database.DistributedCounter.update_one({"_id": running}, {"$set": {"n": 0}})

    during_step(monkeypatch, 0, finish)
    report = queued(follow=True).report("run")
    note = database.Record.find_one({"status": "failed"})["headrace"]
    assert ("takes none" in note["reason"], note["status"], counts(database)) == (
        True,
        "abandoned",
        {1: 6, 0: 1},
    )
    assert report["rounds"]["records"]["dropped"] == {"refused": 1}
    queued(follow=True).report("run")
    assert database.HeadraceWeights.find_one()["path"] == report["model"]


def test_an_unfinished_run_refuses_another_database_and_is_not_left_behind_silently(
    queued, mongod, database, monkeypatch
):
    write(database, quiz(6))
    monkeypatch.setenv("QUEUE", f"{mongod.uri}/{database.name}")
    job = queued(path="mongodb+env://QUEUE", lease_seconds=1)
    interrupt(job, monkeypatch, 3)
    with monkeypatch.context() as patch:
        patch.setenv("QUEUE", f"{mongod.uri}/other")
        assert "not the database that the unfinished run began on" in job.refusal("run")
    assert "has used up 4 records" in job.cli("run", "--set", "train.lr=0.02").err


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_kl_penalty_of_a_queue_is_against_the_model_that_the_run_began_with(queued, database, lora):
    write(database, quiz(6))
    divergences = [line["kl"] for line in logged(queued({"kl": 0.1, "lora": lora}).report("run"))]
    assert divergences[0] == pytest.approx(0, abs=1e-6)
    assert divergences[-1] > 1e-5
