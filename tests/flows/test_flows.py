"""The flows, on a real Prefect server. The command's private server is the one that a test starts itself."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import LogFilter, TaskRunFilter

from headrace.orchestration import server
from headrace.orchestration.task_runs import collect_task_runs
from tests.plugins.retrieval.data import beir
from tests.plugins.rollouts.data import quiz, write
from tests.support import jsonl, sums

HOME = Path(os.environ["PREFECT_HOME"])


@pytest.fixture
def task_runs(prefect):
    """Returns the task runs since the test began, as the server recorded them."""

    def recorded():
        server.wait_until_recorded(ids)
        with get_client(sync_client=True) as client:
            runs = client.read_task_runs(task_run_filter=TaskRunFilter(id={"any_": ids}))
        ids.clear()
        return sorted(runs, key=lambda run: run.start_time)

    with collect_task_runs() as ids:
        yield recorded


def steps_of(runs):
    return [(run.name.split()[0], run.state.name, run.run_count) for run in runs]


def test_each_step_is_a_task_and_the_result_is_that_of_a_direct_run(fresh, task_runs):
    fresh.job(sums(30), holdout=0.2, augment=["turn_prefixes"], seq_len=96, train={"steps": 2})
    report = fresh.report("run", direct=False)
    runs = task_runs()
    names = [
        "download",
        "parse",
        "topics",
        "augment",
        "convert",
        "tokenize",
        "select",
        "evaluate",
        "train",
        "evaluate",
        "promote",
    ]
    assert steps_of(runs) == [(name, "Completed", 1) for name in names]
    with get_client(sync_client=True) as client:
        logs = client.read_logs(LogFilter(task_run_id={"any_": [runs[-3].id]}))
    assert any(log.message.startswith("step 2/2") for log in logs)

    assert fresh.report("evaluate", direct=False)["metrics"] == report["metrics"]["before"]
    fresh.store = fresh.folder / "other"
    assert fresh.report("run")["metrics"] == report["metrics"]


def test_a_kinds_own_stages_are_tasks(search, task_runs):
    beir(search, {"a": "mill", "b": "mill wheel"}, {"q": "mill"}, train="q\ta\t1")
    search.job(sources=["set"], mine={"ranks": [0, 5]}).report("prepare", direct=False)
    names = "download qrels parse convert mine batches passages tokenize select"
    assert steps_of(task_runs()) == [(name, "Completed", 1) for name in names.split()]


def test_a_queue_behind_a_secret_block_trains_in_one_task_and_the_server_sees_no_password(
    fresh, mongod, database, task_runs
):
    from prefect.blocks.system import Secret

    database.command("createUser", "me", pwd="hunter2", roles=["readWrite"])
    write(database, quiz(4))
    Secret(value=f"{mongod.uri.replace('://', '://me:hunter2@')}/{database.name}").save("rollouts")
    fresh.job(kind="rollouts", sources=[{"path": "mongodb+secret://rollouts", "round_size": 2}])
    assert fresh.report("run", direct=False)["rounds"]["count"] == 4
    assert [name for name, _, _ in steps_of(task_runs())].count("tokenize") == 1
    with get_client(sync_client=True) as client:
        shown = repr([client.read_flow_runs(), client.read_logs(sort="TIMESTAMP_DESC")])
    assert ("Round 4" in shown, "hunter2" in shown) == (True, False)
    assert (
        "no Secret block named 'other'"
        in fresh.cli("run", "--set", "sources.0.path=mongodb+secret://other").err
    )


def test_a_passing_fault_is_retried(fresh, site, task_runs):
    site.faults = [503, 503]
    assert (
        fresh.job(sources=[site.add("/a.jsonl", jsonl(sums(3)))]).report("prepare", direct=False)["samples"]
        == 3
    )
    assert steps_of(task_runs())[0] == ("download", "Completed", 3)


def test_a_fault_in_the_job_is_not_retried_and_shows_no_traceback(fresh, site, task_runs):
    result = fresh.job(sources=[f"{site.url}/gone.jsonl"]).cli("prepare", direct=False)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert steps_of(task_runs()) == [("download", "Failed", 1)]


def test_a_thousand_tiny_files_take_no_more_tasks_than_one(fresh, task_runs):
    for number in range(1000):
        fresh.write(f"many/{number}.jsonl", sums(1, number))
    report = fresh.job(sources=["many"]).report("prepare", direct=False)
    assert report["records"]["kept"] == 1000
    assert report["parts"]["built"] < 20
    assert len(task_runs()) == 6


FAULTY = """
import logging, os, pathlib, signal
from headrace.plugin import Augmenter
from headrace.plugins.language.documents import Document
here = pathlib.Path(__file__).parent

class Faulty(Augmenter):
    record_type, random = Document, False
    def augment(self, record, rng):
        with (here / "seen").open("a") as seen:
            seen.write(record.text[:2] + "\\n")
        print("printed", record.text[:2])
        logging.getLogger(__name__).info("logged %s", record.text[:2])
        if record.text.startswith("05") and (here / "armed").exists():
            (here / "armed").unlink()
            {fault}
        yield record
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise OSError('disk hiccup')", "disk hiccup"), ("os.kill(os.getpid(), signal.SIGKILL)", "died")],
)
def test_a_worker_that_raises_or_is_killed_fails_the_task_and_its_retry_keeps_finished_parts(
    fresh, task_runs, monkeypatch, fault, cause
):
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 20)  # a part for each file
    fresh.write("faulty.py", FAULTY.format(fault=fault))
    fresh.write("armed", "")
    for number in range(6):
        fresh.write(f"texts/{number}.txt", f"{number:02} and some more text")
    result = fresh.job(kind="text", sources=["texts"], augment=["faulty:Faulty"]).cli(
        "prepare", "--workers", 2, direct=False
    )
    assert result.code == 0
    assert cause in result.err
    runs = task_runs()
    assert ("augment", "Completed", 2) in steps_of(runs)
    with get_client(sync_client=True) as client:
        assert {"printed 05", "logged 05"} <= {
            log.message for log in client.read_logs(LogFilter(task_run_id={"any_": [runs[2].id]}))
        }
    seen = (fresh.folder / "seen").read_text().split()
    assert seen.count("05") == 2
    assert len(seen) <= 8  # the other worker may have been in the middle of one part


def test_a_configured_server_that_is_down_is_named(fresh):
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": f"http://127.0.0.1:{server.free_port()}/api"}):
        result = fresh.job(sums(1)).cli("prepare", direct=False)
    assert result.code == 1
    assert "does not answer" in result.err


def descendants(pid):
    import psutil

    return psutil.Process(pid).children(recursive=True)


def test_the_private_server_records_every_task_and_ends_with_the_command(fresh, prefect):
    fresh.write("private.jsonl", sums(3))
    command = [
        sys.executable,
        "-m",
        "headrace",
        *fresh.job(sources=["private.jsonl"]).arguments("prepare", "--json"),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["samples"] == 3
    assert done.stderr == "Starting a private Prefect server. --direct runs without one.\n"
    with sqlite3.connect(HOME / "headrace.db") as database:
        states = database.execute(
            "select state_name from task_run where name like '% private.jsonl'"
        ).fetchall()
    assert states == [("Completed",)] * 4


def test_a_killed_command_leaves_no_server_or_worker(fresh, prefect):
    import psutil

    fresh.write("faulty.py", FAULTY.format(fault="import time; time.sleep(120)"))
    armed = fresh.write("armed", "")
    fresh.job([{"text": "05"}], kind="text", augment=["faulty:Faulty"])
    with subprocess.Popen(
        [sys.executable, "-m", "headrace", *fresh.arguments("prepare", "--workers", 2)]
    ) as process:
        while armed.exists():
            assert process.poll() is None
            time.sleep(0.1)
        started = descendants(process.pid)
        process.send_signal(signal.SIGKILL)
    assert len(started) >= 3
    _, alive = psutil.wait_procs(started, timeout=30)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
