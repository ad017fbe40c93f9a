import threading
from pathlib import Path

from headrace.runs import gc
from headrace.store import Store
from tests.plugins.images.test_images import asking, picture
from tests.plugins.sources.test_finding import zipped
from tests.support import jsonl, sums
from tests.training.runs import during_step, interrupt, uninterrupted, weights


def size(store):
    return sum(path.lstat().st_size for path in store.rglob("*") if path.is_file())


def test_gc_keeps_the_current_and_the_newest_runs_and_its_dry_run_says_what_it_frees(growing):
    job = growing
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


def test_gc_keeps_what_an_unfinished_run_needs(growing, monkeypatch):
    job = growing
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


def test_gc_is_safe_beside_a_job_that_reuses_what_nothing_else_needs(growing, monkeypatch):
    job = growing
    whole = uninterrupted(job)
    job.prepare()
    job.prepare("--set", "seq_len=64")  # the first preparation's shards are garbage now
    stop, sweeps = threading.Event(), []

    def keep_sweeping():
        while not stop.is_set():
            sweeps.append(gc.collect_garbage(Store(job.store), 1, dry_run=False))

    sweeper = threading.Thread(target=keep_sweeping)
    original = Store.has
    monkeypatch.setattr(Store, "has", lambda *a: (original(*a), sweeper.ident or sweeper.start())[0])
    during_step(monkeypatch, 1, lambda: stop.wait(0.3))
    try:
        result = job.cli("run")
    finally:
        stop.set()
        sweeper.join()
    assert (result.code, "corrupt" in result.err, any(each.files for each in sweeps)) == (0, False, True)
    assert weights(job.report("run")) == weights(whole)


def test_gc_keeps_a_model_that_another_job_builds_on(growing):
    job = growing
    first = job.report("run")["model"]
    other = "--set", "name=other", "--set", f"model={first}"
    expected = job.report("run", *other)["model"]
    for rate in (0.1, 0.2):
        job.report("run", "--set", f"train.lr={rate}")
    job.write(".headrace/jobs/.DS_Store", "")
    job.report("gc", "--keep", 1)
    assert job.report("run", *other)["model"] == expected
