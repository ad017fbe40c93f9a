from tests import tiny
from tests.plugins.retrieval.data import beir
from tests.support import sums


def test_status_names_the_files_that_changed_and_predicts_what_is_built(growing):
    job = growing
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


def test_status_names_the_settings_that_changed(growing):
    job = growing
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
