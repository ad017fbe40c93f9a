"""Damaged bookkeeping gives the right result, or a message that names the cure."""

import json
from pathlib import Path

import pytest

from headrace.plugins.sources import streams
from tests.plugins.sources.test_finding import zipped
from tests.support import jsonl, sums
from tests.training.runs import interrupt, job_for, uninterrupted, weights


def truncate(path, fraction):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * fraction)])


@pytest.mark.parametrize("is_consistent", [False, True])
def test_a_checkpoint_with_an_altered_step_skips_no_steps(fresh, monkeypatch, is_consistent):
    job = job_for(fresh)
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 3)
    (path,) = job.store.glob("runs/*/checkpoints/*/state.json")
    state = json.loads(path.read_text())
    state["step"] += 3
    state["loader"]["step"] += 3 * is_consistent
    path.write_text(json.dumps(state))
    result = job.cli("run", "--json")
    assert ("is corrupt" in result.err, weights(json.loads(result.out))) == (True, weights(whole))


@pytest.mark.parametrize(
    ("pattern", "fraction"),
    [
        ("runs/pending/*.json", 0),
        ("evaluations/*/metrics.json", 0),
        ("manifests/*.json", 0.5),
        ("runs/*/metrics.jsonl", 0.3),
    ],
)
def test_an_unfinished_run_recovers(fresh, monkeypatch, pattern, fraction):
    job = job_for(fresh)
    whole = uninterrupted(job)
    interrupt(job, monkeypatch, 3)
    (path,) = job.store.glob(pattern)
    truncate(path, fraction)
    assert job.cli("status").code == 0
    report = job.report("run")
    assert (weights(report), report["metrics"], report["promoted"]) == (
        weights(whole),
        whole["metrics"],
        True,
    )


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_no_damaged_file_of_a_finished_job_gives_a_traceback_or_another_result(fresh, fraction):
    job = job_for(fresh, steps=2)
    job.report("run", "--set", "train.steps=1")
    job.report("promote", "--pin")
    job.report("promote", "--unpin")
    expected = job.report("run")
    folders = ("jobs/job", "manifests", "evaluations", f"runs/{Path(expected['model']).parent.name}")
    files = {
        path: path.read_bytes()
        for folder in folders
        for path in (job.store / folder).rglob("*")
        if path.is_file()
    }
    failures = []
    for path in (path for path in files if ".json" in path.name or path.suffix == ".topics"):
        truncate(path, fraction)
        for command in ("history", "status", "gc", "run"):
            result = job.cli(command, "--json", *["--dry-run"] * (command == "gc"))
            if result.code:
                names_cure = path.name in result.err and any(
                    cure in result.err for cure in ("Restore", "Remove")
                )
                failures += [] if result.code == 2 and names_cure else [(path, command, result.err[-400:])]
            elif command == "run":
                assert {
                    key: json.loads(result.out)[key] for key in ("model", "metrics", "promoted")
                }.items() <= expected.items(), path
        for each, data in files.items():
            each.write_bytes(data)
    assert failures == []


def test_train_names_the_cure_for_a_truncated_manifest(fresh):
    job = job_for(fresh)
    truncate(Path(job.manifest()), 0.5)
    assert "headrace prepare" in job.refusal("train")
    job.prepare()
    assert job.report("train")["promoted"]


@pytest.mark.parametrize(
    ("tonight", "is_rewritten"), [(sums(1576), True), (sums(7000, 50), True), (sums(6100), False)]
)
def test_a_source_that_is_rewritten_while_it_is_read_fails(fresh, monkeypatch, tonight, is_rewritten):
    job, original, done = fresh.job(sums(6000)), streams.read_blocks, []

    def read_blocks(*arguments, **keys):
        for number, block in enumerate(original(*arguments, **keys)):
            yield block
            if number == 1 and not done:
                done.append(job.write("data.jsonl", tonight))

    monkeypatch.setattr(streams, "PART_BYTES", 20_000)
    monkeypatch.setattr("headrace.plugins.sources.formats.json.read_blocks", read_blocks)
    result = job.cli("prepare")
    assert (len(done), result.code != 0, "Traceback" in result.err) == (1, is_rewritten, False)
    assert ("data.jsonl was rewritten while it was read" in result.err) == is_rewritten
    assert job.prepare()["records"]["read"] == len(tonight)


def test_an_idle_job_keeps_only_its_own_archive(fresh):
    fresh.write("idle.zip", zipped({"a.jsonl": jsonl(sums(5))}))
    fresh.job(name="idle", sources=["idle.zip"]).prepare()
    for count in (6, 7, 8):
        fresh.write("busy.zip", zipped({"a.jsonl": jsonl(sums(count))}))
        fresh.job(name="busy", sources=["busy.zip"]).prepare()
    fresh.report("gc")
    kept = sorted(len(path.read_text().splitlines()) for path in fresh.store.glob("unpacked/**/a.jsonl"))
    assert kept == [5, 8]
