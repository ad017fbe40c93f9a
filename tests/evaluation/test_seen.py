"""A comparison leaves out the records that either model has seen."""

import random

import pytest

from tests.evaluation.nights import CONTINUING
from tests.support import chat, sums

EPOCH = {key: value for key, value in CONTINUING.items() if key != "steps"} | {
    "epochs": 1,
    "rows_per_step": 16,
}


def held_out(job):
    return set(job.texts()["held_out"])


def test_an_equal_model_is_not_refused_after_a_change_of_system_prompt(fresh):
    def night(system):
        records = [{"messages": [{"role": "system", "content": system}, *r["messages"]]} for r in sums(100)]
        train = EPOCH | {"start_from": "base"}
        job = fresh.job(records, seq_len=128, holdout=0.25, holdout_by="record", train=train, gate={})
        return job.report("run"), {text.partition("brief.")[2] for text in held_out(job)}

    (_, before), (report, after) = night("Be brief."), night("Be very brief.")
    assert report["gate"]["left_out"] == len(after - before) > 10
    assert report["comparison"][0]["records"] == len(after & before)


def test_raising_holdout_leaves_out_what_an_ancestor_trained_on_even_after_gc(fresh):
    job = fresh.job(sums(100), seq_len=96, holdout=0.2, train=EPOCH, gate={"margin": -9})
    first, before = job.report("run"), held_out(job)
    for start in (200, 300, 400, 500):
        job.job(sums(40, start), seq_len=96, holdout=0.2, train=EPOCH, gate=False).report("run")
    assert first["model"].split("/")[-2] in job.report("gc", "--keep", 1)["runs"]

    job.job(sums(100), seq_len=96, holdout=0.5, train=EPOCH, gate={"margin": -9})
    report, newly_held_out = job.report("run"), len(held_out(job) - before)
    assert (report["gate"]["left_out"], report["gate"]["topics"]) == (newly_held_out, len(before))
    assert f"{newly_held_out} held-out records are left out" in report["verdict"]


def test_near_copies_in_a_file_that_sorts_first_are_left_out(fresh):
    words = [a + b + c for a in "bcdfgh" for b in "aeiou" for c in "lmnrst"]
    essays = [" ".join(random.Random(n).choices(words, k=60)) for n in range(60)]
    fresh.write("d/b.jsonl", [{"text": essay} for essay in essays])
    job = fresh.job(kind="text", sources=["d"], dedup="near", seq_len=512, holdout=0.4, train=EPOCH, gate={})
    job.report("run")
    before = {text[:40] for text in held_out(job)}

    fresh.write("d/a.jsonl", [{"text": f"{essay} fin"} for essay in essays])
    report, after = job.report("run"), {text[:40] for text in held_out(job)}
    assert report["records"]["dropped"] == {"near duplicate": 60}
    assert report["gate"]["left_out"] == len(after - before) > 5


def test_a_record_that_no_step_reached_is_not_seen(fresh):
    train = CONTINUING | {"steps": 1, "rows_per_step": 1}
    job = fresh.job(sums(100), seq_len=64, holdout=0.1, train=train, gate=False)
    job.report("run")
    left_out = job.job(seq_len=64, holdout=0.9, train=train, gate={}).report("run")["gate"]["left_out"]
    assert left_out <= 2


def test_a_gate_with_no_unseen_record_refuses_and_says_why(fresh):
    records = [chat(f"Case {n}?", "Yes.") for n in range(20)]
    fresh.write("test.jsonl", sums(20))
    keys = {"sources": ["data.jsonl", {"path": "test.jsonl", "role": "eval"}], "seq_len": 96, "gate": {}}
    assert fresh.job(records, train=EPOCH, **keys).report("run")["promoted"]
    fresh.write("test.jsonl", records)
    report = fresh.job(sums(20), train=EPOCH, **keys).report("run")
    assert (report["promoted"], report["gate"]["left_out"]) == (False, 20)
    assert "no held-out record is left that training has not seen" in report["verdict"]


@pytest.mark.parametrize(
    ("first", "then", "is_seen"), [(None, "a", True), ("a", None, True), ("a", "b", False)]
)
def test_prompts_decide_what_is_seen_unless_both_nights_name_their_groups(fresh, first, then, is_seen):
    def night(group, holdout, *sequel):
        records = [chat(f"Question {n}?", "Yes.", *sequel, a=n, b=100 + n) for n in range(30)]
        sources = [{"path": "data.jsonl", "fields": {"group": group} if group else {}}]
        return fresh.job(records, sources=sources, seq_len=128, holdout=holdout, train=EPOCH).report("run")

    night(first, 0)
    report = night(then, 0.4, "Sure?", "Quite.")
    assert report["gate"]["left_out"] == report["records"]["held_out"] * is_seen
