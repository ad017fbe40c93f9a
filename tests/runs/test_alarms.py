import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.evaluation.nights import TRAIN
from tests.support import chat, sums
from tests.training.runs import interrupt


def test_a_night_that_drops_a_quarter_of_its_records_is_promoted_only_with_a_warning(fresh):
    job = fresh.job(sums(70), seq_len=96, train=TRAIN)
    job.report("run")
    job.write("data.jsonl", sums(74) + sums(26))
    result = job.cli("run", "--json")
    assert "warning: data.jsonl: 26% of its records are dropped, against 0% before" in result.err
    report = json.loads(result.out)
    assert [
        warning in Path(report["report"]).read_text().replace("&#39;", "'") for warning in report["warnings"]
    ] == [True]


@pytest.mark.parametrize(
    ("tonight", "alarm"),
    [
        (sums(200), None),
        (sums(230), None),
        (sums(195) + sums(3), None),
        (sums(100), "shrunk from 200 records to 100"),
        (sums(700), "grown from 200 records to 700"),
        (sums(203) + sums(15), "15 more records, with 18 added, are dropped"),
        ([chat(f"{n}?", "So it is. " * 20) for n in range(200)], "tokens on average"),
    ],
)
def test_a_source_that_moves_far_raises_an_alarm(fresh, tonight, alarm):
    for count in (180, 200):
        assert fresh.job(sums(count)).prepare()["warnings"] == []
    warnings = fresh.job(tonight).prepare()["warnings"]
    assert [alarm in warning for warning in warnings] == [True] * bool(alarm)


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"max_dropped": 0.2}, "10 of 40 records (25.0%) are dropped"),
        ({"min_records": 31}, "30 usable records"),
    ],
)
def test_expect_fails_a_job_before_training(fresh, expect, message):
    job = fresh.job(sums(30) + sums(10), sources=[{"path": "data.jsonl", "expect": expect}], train=TRAIN)
    assert message in job.refusal("run")
    assert message in job.refusal("train")
    assert not list(job.store.glob("runs/*/run.json"))


def test_expect_notices_days_without_a_new_record_and_retrains_nothing(fresh, monkeypatch):
    model = fresh.job(sums(30), seq_len=96, train=TRAIN).report("run")["model"]
    source = {"path": "data.jsonl", "expect": {"max_stale_days": 2, "min_records": 5, "max_dropped": 0}}
    job = fresh.job(sources=[source], seq_len=96, train=TRAIN)
    assert job.report("run")["model"] == model

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(UTC) + timedelta(days=3)

    for module in ("alarms", "expectations"):
        monkeypatch.setattr(f"headrace.runs.{module}.datetime", Later)
    job.write("data.jsonl", sums(29)[::-1])
    assert "no new record has come for 3.0 days" in job.refusal("run")
    job.write("data.jsonl", sums(31))
    assert job.report("run")["promoted"]


def test_an_alarm_stands_until_a_model_is_promoted(fresh):
    fresh.write("other.jsonl", sums(60, 500))
    job = fresh.job(sums(60), sources=["data.jsonl", "other.jsonl"], seq_len=96, train=TRAIN)
    job.prepare()
    job.write("other.jsonl", sums(30, 500))
    counts = []
    for night, flags in enumerate([["--no-promote"], [], []]):
        job.write("data.jsonl", sums(60 + night))
        counts.append(len(job.report("run", *flags)["warnings"]))
    assert (counts, job.prepare()["warnings"]) == ([1, 1, 0], [])


def test_an_unfinished_run_that_breaks_a_new_expect_does_not_block_the_job(fresh, monkeypatch):
    interrupt(fresh.job(sums(40) + sums(20), seq_len=96, train=TRAIN), monkeypatch, 3)
    source = {"path": "data.jsonl", "expect": {"max_dropped": 0.1}}
    report = fresh.job(sums(50), sources=[source], seq_len=96, train=TRAIN).report("run")
    assert (report["records"]["read"], report["promoted"]) == (50, True)
