from pathlib import Path

import numpy as np
import pytest

from headrace.reports.trends import find_trends
from headrace.runs.night_scores import NightScores, Series
from tests.evaluation.nights import CONTINUING
from tests.support import sums

NAME = "<img src=x onerror=alert(1)>"


def test_ten_nights_are_listed_and_drawn_after_gc(fresh, page):
    def night(number, *flags, duplicates=0):
        source = {"path": "data.jsonl", "name": NAME}
        records = sums(60 + 5 * number) + sums(duplicates)
        fresh.job(records, sources=[source], seq_len=96, holdout=0.3, train=CONTINUING | {"steps": 2})
        return fresh.report("run", *flags)

    reports = [night(n) for n in (1, 2, 3)]
    reports += [night(4, "--set", "train.lr=3"), night(5), night(6, duplicates=40)]
    fresh.report("promote", "--pin", reports[4]["model"])
    reports.append(night(7))
    fresh.report("promote", "--unpin")
    reports += [night(n) for n in (8, 9, 10)]
    assert "Night 10" in Path(reports[-1]["history"]).read_text()
    fresh.report("promote")
    assert "Rolled back" in Path(reports[-1]["history"]).read_text()
    before = fresh.report("history")
    assert fresh.report("gc", "--keep", 1)["runs"]
    (fresh.folder / "data.jsonl").unlink()

    history = fresh.report("history")
    runs = history["runs"]
    assert [run | {"model": None} for run in runs] == [run | {"model": None} for run in before["runs"]]
    assert "".join(run["outcome"][0] for run in runs) == "ppprpphppp"
    assert [run["night"] for run in runs if run["current"]] == [9]
    assert [run["settings"] for run in runs[3:5]] == [["train.lr: 0.01 -> 3"], ["train.lr: 3 -> 0.01"]]
    assert (runs[5]["sources"][NAME]["dropped"], len(runs[5]["warnings"])) == ({"duplicate": 40}, 1)
    assert [event["text"].split()[0] for event in runs[4]["events"]] == ["Promoted", "Pinned.", "Unpinned."]

    shared = [run["shared"]["loss"] for run in runs]
    assert {each["records"] for each in shared} == {reports[0]["records"]["held_out"]}
    night(1, "--no-promote")
    expected = fresh.report("evaluate", "--model", reports[-1]["model"])["metrics"]["loss"]
    assert shared[-1]["new"] == pytest.approx(expected, rel=1e-4) != reports[-1]["metrics"]["after"]["loss"]
    assert "plainly worse" in fresh.cli("history").out

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(Path(history["page"]).as_uri())
    assert (len(requests), page.locator("img").count(), page.locator("svg").count()) == (1, 0, 2)
    assert page.locator("svg").first.locator("g").count() == 11
    assert NAME in page.inner_text("body")
    page.locator(f"[id='{runs[0]['run']}']").get_by_role("link", name="report").click()
    assert (runs[0]["model"], runs[0]["run"] in page.title()) == (None, True)


def test_a_job_without_runs_has_an_empty_history(fresh):
    history = fresh.job(sums(5)).report("history")
    assert (history["runs"], "No model is current" in Path(history["page"]).read_text()) == ([], True)


@pytest.mark.parametrize(
    ("keys", "scoring", "spans"),
    [
        (range(100), "a", [(10, 2)]),
        (range(5, 20), "a", [(5, 2)]),
        (range(6, 20), "a", [(10, 1), (14, 1)]),
        (range(101), "a", [(10, 1), (101, 1)]),
        (range(10), "another tokenizer", [(10, 1), (10, 1)]),
    ],
)
def test_a_span_ends_where_scores_cannot_be_compared(keys, scoring, spans):
    def scores(keys, scoring):
        arrays = np.array(keys, "<u8"), np.ones(len(keys)), np.array(keys, float)
        return NightScores(scoring, [Series("loss", None, *(array.tobytes() for array in arrays))])

    (trend,) = find_trends({1: scores(range(10), "a"), 2: scores(keys, scoring)})
    assert [(span.units, len(span.points)) for span in trend.spans] == spans
    assert [len({point.new for point in span.points}) for span in trend.spans] == [1] * len(spans)
