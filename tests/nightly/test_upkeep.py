import threading
from pathlib import Path

import pytest

from headrace import sweeping
from headrace.store import Store
from tests import tiny
from tests.images.test_images import asking, picture
from tests.retrieval.data import beir
from tests.rollouts.test_mongo import during_step
from tests.sources.test_finding import zipped
from tests.support import jsonl, sums
from tests.training.test_runs import interrupt, uninterrupted, weights

TRAIN = {"steps": 3, "rows_per_step": 2, "checkpoint_every": 1, "device": "cpu"}


@pytest.fixture
def job(fresh, monkeypatch):
    monkeypatch.setattr("headrace.plugins.sources.streams.PART_BYTES", 2000)
    monkeypatch.setattr("headrace.parts.PART_BYTES", 2000)
    fresh.write("d/a.jsonl", sums(60))
    fresh.write("d/b.jsonl", sums(2, 100))
    fresh.write("t.jinja", tiny.CHATML)
    return fresh.job(sources=["d"], chat_template="t.jinja", seq_len=96, holdout=0.2, train=TRAIN)


def test_status_names_the_files_that_changed_and_predicts_what_is_built(job):
    assert not job.report("status")["prepared"]
    run = job.report("run")
    status = job.report("status")
    assert (status["sources"]["d"]["would_build"], status["training"]) == ({}, "nothing")
    assert [(each["model"], each["current"], each["metrics"]) for each in status["runs"]] == [
        (run["model"], True, run["metrics"])
    ]

    job.write("d/a.jsonl", sums(61))
    job.write("d/c.jsonl", sums(1, 200))
    (job.folder / "d/b.jsonl").unlink()
    status = job.report("status")
    assert status["sources"]["d"]["files"] == {
        "d/a.jsonl": "changed",
        "d/b.jsonl": "removed",
        "d/c.jsonl": "new",
    }
    assert "changed: d/a.jsonl" in job.cli("status").out
    assert status["sources"]["d"]["would_build"] == {"parse": job.prepare()["parts"]["built"]}


def test_status_names_the_settings_that_changed(job):
    parts = job.report("run")["parts"]["built"]
    job.write("t.jinja", "Hi. " + tiny.CHATML)
    status = job.report("status", "--set", "seq_len=128")
    assert status["settings"] == ["seq_len: 96 -> 128", "the chat template has changed"]
    assert status["sources"]["d"]["would_build"] == {"convert": parts}
    job.write("t.jinja", tiny.CHATML)
    status = job.report("status", "--set", "train.lr=0.5")
    assert (status["training"], status["settings_since_last_run"]) == ("start", ["train.lr: not set -> 0.5"])


def test_status_does_not_run_a_kinds_costly_stage(search, monkeypatch):
    beir(search, {"a": "mill", "b": "mill wheel"}, {"q": "mill"}, train="q\ta\t1")
    search.job(sources=["set"], mine={"count": 3}).prepare()
    monkeypatch.setattr("headrace.plugins.retrieval.mining._mine", None)
    assert search.report("status", "--set", "seed=5")["sources"]["set"]["would_build"] == {"mine": 1}


def size(store):
    return sum(path.lstat().st_size for path in store.rglob("*") if path.is_file())


def test_gc_keeps_the_current_and_the_newest_runs_and_its_dry_run_says_what_it_frees(job):
    models = []
    for night in range(4):
        job.write("d/b.jsonl", sums(3, 100 * (night + 1)))
        models.append(Path(job.report("run")["model"]))
    job.report("promote", models[0].parent.name)
    before, dry = size(job.store), job.report("gc", "--keep", 1, "--dry-run")
    assert size(job.store) == before
    assert job.report("gc", "--keep", 1) == dry | {"dry_run": False}
    assert (before - size(job.store), dry["bytes_by_type"]["objects"] > 0) == (dry["bytes"], True)
    assert [model.exists() for model in models] == [True, False, False, True]
    assert "has been freed" in job.refusal("promote", models[1].parent.name)
    assert (job.report("run")["parts"]["built"], job.report("gc", "--keep", 1)["runs"]) == (0, [])


def test_gc_keeps_what_an_unfinished_run_needs(job, monkeypatch):
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 2)
    job.write("d/a.jsonl", sums(9, 500))
    job.prepare()
    assert job.report("gc")["bytes"]
    assert weights(job.report("run")) == weights(whole)


def test_gc_keeps_images_and_the_last_download_and_frees_older_ones(fresh, vision, site):
    def publish(colour):
        return site.add("/a.zip", zipped({"a.jsonl": jsonl([asking("a.png")]), "a.png": picture(colour)}))

    images = [
        Path(fresh.job(model=vision, sources=[publish(c)]).inspect()[0]["images"][0]) for c in ("red", "blue")
    ]
    fresh.report("gc")
    assert ([each.exists() for each in images], len(list(fresh.store.glob("unpacked/*/")))) == (
        [False, True],
        1,
    )
    assert (fresh.prepare()["parts"]["built"], site.statuses[-1]) == (0, 304)


def test_gc_is_safe_beside_a_job_that_reuses_what_nothing_else_needs(job, monkeypatch):
    whole = uninterrupted(job)
    job.prepare()
    job.prepare("--set", "seq_len=64")  # the first preparation's shards are garbage now
    stop, sweeps = threading.Event(), []

    def keep_sweeping():
        while not stop.is_set():
            sweeps.append(sweeping.sweep(Store(job.store), 1, dry=False))

    sweeper = threading.Thread(target=keep_sweeping)
    original = Store.has
    monkeypatch.setattr(Store, "has", lambda *a: (original(*a), sweeper.ident or sweeper.start())[0])
    during_step(monkeypatch, 1, lambda: stop.wait(0.3))
    try:
        result = job.cli("run")
    finally:
        stop.set()
        sweeper.join()
    assert (result.code, "damaged" in result.err, any(each.files for each in sweeps)) == (0, False, True)
    assert weights(job.report("run")) == weights(whole)


def test_gc_keeps_a_model_that_another_job_builds_on(job):
    first = job.report("run")["model"]
    other = "--set", "name=other", "--set", f"model={first}"
    expected = job.report("run", *other)["model"]
    for rate in (0.1, 0.2):
        job.report("run", "--set", f"train.lr={rate}")
    job.write(".headrace/jobs/.DS_Store", "")
    job.report("gc", "--keep", 1)
    assert job.report("run", *other)["model"] == expected
