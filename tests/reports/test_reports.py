"""The report of a run, and the trace of steps and records."""

import re
from pathlib import Path

import pytest

from headrace.training import step as training_step
from tests.plugins.rollouts.data import quiz, write
from tests.support import chat, jsonl, sums
from tests.training.runs import interrupt

HOSTILE = "<script>document.title='run'</script><img src=x onerror=alert(1)> **bold** [a](b) \x1b[2J"
TRAIN = {"steps": 5, "rows_per_step": 2, "lr": 0.01, "checkpoint_every": 2}


@pytest.fixture
def seen(monkeypatch):
    """For each step, the samples that the model was given."""
    steps, accumulate = [], training_step.accumulate_gradients

    def noting(learner, batch, *rest):
        rows = zip(batch["input_ids"], batch["lengths"], strict=True)
        steps.append({tuple(each.tolist()) for row, sizes in rows for each in row[: sum(sizes)].split(sizes)})
        return accumulate(learner, batch, *rest)

    monkeypatch.setattr(training_step, "accumulate_gradients", noting)
    return steps


def fates(job, record, *flags):
    return job.report("trace", "--record", record, *flags)["records"]


def test_a_trace_names_what_the_model_was_given(fresh, seen, monkeypatch):
    monkeypatch.setattr("headrace.shards.parts.PART_BYTES", 500)
    monkeypatch.setattr("headrace.shards.groups.TARGET_GROUP_TOKENS", 300)
    for number in range(4):
        fresh.write(f"a/{number}.jsonl", sums(10, 10 * number))
    fresh.write("b.jsonl", jsonl([*sums(3, 50), sums(1)[0]]) + "{oops\n")
    sources = [{"path": "a", "weight": 1}, {"path": "b.jsonl", "weight": 2}]
    fresh.job(sources=sources, seq_len=128, holdout=0.1, seed=3, train=TRAIN)
    samples = {each["record"]: each for each in fresh.inspect()}
    planned = fresh.report("trace", "--step", 5)
    run = Path(fresh.report("run")["model"]).parent.name
    assert fresh.report("trace", "--step", 5) == planned | {"run": run}
    for step, given in enumerate(seen, 1):
        traced = fresh.report("trace", "--step", step)["records"]
        assert {tuple(samples[each["record"]]["input_ids"]) for each in traced} == given

    found = [
        each
        for file in (*(f"{n}.jsonl" for n in range(4)), fresh.folder / "b.jsonl")
        for each in fates(fresh, file)
    ]
    assert {each["fate"] for each in found} == {"trained", "not reached", "held out", "dropped"}
    for each in found[:-2]:
        sample = samples[each["record"]]
        assert each["steps"] == [n for n, given in enumerate(seen, 1) if tuple(sample["input_ids"]) in given]
        assert (each["fate"] == "held out") == (sample["split"] == "held_out")
    assert (
        "b.jsonl:4: dropped: duplicate: same as a/0.jsonl:1"
        in fresh.cli("trace", "--record", "b.jsonl:4").out
    )
    assert found[-1]["reason"] == "invalid JSON"

    fresh.write("b.jsonl", sums(9, 70))
    fresh.report("run")
    assert len(fates(fresh, "b.jsonl")) == 9
    assert fates(fresh, "b.jsonl", "--run", run[:6]) == found[-5:]
    assert "there are 5 steps" in fresh.refusal("trace", "--step", 6)
    assert "no record starts at b.jsonl:99" in fresh.refusal("trace", "--record", "b.jsonl:99")
    assert "'c.jsonl' is no file that was read" in fresh.refusal("trace", "--record", "c.jsonl:1")


def test_an_unfinished_run_has_only_the_steps_that_it_took(fresh, monkeypatch):
    fresh.job(sums(40), seq_len=128, train=TRAIN)
    interrupt(fresh, monkeypatch, 3)
    assert max(step for each in fates(fresh, "data.jsonl") for step in each["steps"]) == 3


def test_the_rounds_of_a_queue_are_traced_and_reported(fresh, mongod, database, seen):
    write(database, quiz(6))
    source = {"path": f"{mongod.uri}/{database.name}", "round_size": 4}
    fresh.job(kind="rollouts", sources=[source], seq_len=48, train={"rows_per_step": 2})
    samples = {each["record"]: tuple(each["input_ids"]) for each in fresh.inspect()}
    report = fresh.report("run")
    for step, given in enumerate(seen, 1):
        traced = [each["record"] for each in fresh.report("trace", "--step", step)["records"]]
        assert set(map(samples.get, traced)) == given
        assert fates(fresh, traced[0])[0]["steps"] == [step]
    assert re.search(r"<td>12<td>12<td>0\s", Path(report["report"]).read_text())


def test_the_report_shows_the_run_and_keeps_data_as_text(fresh, page):
    fresh.write("<b>.jsonl", [chat(HOSTILE, HOSTILE), *sums(40), chat(HOSTILE, HOSTILE), {HOSTILE: 1}])
    fresh.write("notes.txt", "".join(f"Note {n}.\n" for n in range(30)))
    sources = [
        {"path": "<b>.jsonl", "weight": 3},
        {"path": "notes.txt", "kind": "text", "split_by": "line", "weight": 1},
    ]
    fresh.job(name="<i>job", sources=sources, seq_len=256, holdout=0.2, gate={}, train=TRAIN | {"steps": 12})
    report, requests = fresh.report("run"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path(report["report"]).as_uri())
    assert len(requests) == 1
    assert page.title().startswith("<i>job: run ")
    assert page.locator("script, img, a, i, td b").count() == 0

    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert page.locator("pre mark").first.inner_text() == f"{shown}<|im_end|>"
    assert report["verdict"] in page.locator(".verdict").inner_text()
    accounts = page.locator("table", has_text="Share of the run")
    cells = accounts.locator("tr", has_text="<b>.jsonl").locator("td").all_inner_texts()
    records = report["sources"]["<b>.jsonl"]["records"]
    assert cells[1:5] == ["43", str(records["kept"]), str(records["held_out"]), "2"]
    assert float(cells[-1].strip("% ")) == pytest.approx(75, abs=3)
    text = page.inner_text("body")
    assert "<b>.jsonl:42 same as <b>.jsonl:1" in text
    assert '{"<script>' in text
    assert [page.locator(mark).count() for mark in ("svg", "polyline", "circle")] == [3, 1, 2]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_report_shows_no_secret_of_a_dropped_record(fresh):
    fresh.job(
        [*sums(9), {"url": "https://me:hunter2@host/a.png?sig=hunter2", "api_key": "hunter2"}], train=TRAIN
    )
    text = Path(fresh.report("run")["report"]).read_text()
    assert "https://host/a.png" in text
    assert "hunter2" not in text
